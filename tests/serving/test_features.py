"""vLLM's ways to run a model faster leave its tokens as they are. All use graphs."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.serving.engine import GRAPHS, greedy_tokens, prompts_for, serve
from tests.serving.tiny_models import save_language_model


def assert_tokens(results, reference, rounds):
    expected = [[greedy_tokens(reference, prompt) for prompt in prompts] for prompts in rounds]
    assert results["tokens"] == expected


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"], ids=["tensors", "experts"])
def test_two_ranks(kind, tmp_path):
    reference = save_language_model(kind, tmp_path / "model")
    rounds = [prompts_for(reference, 5, 140, 17)]
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": kind == "qwen3_moe"}
    assert_tokens(
        serve(tmp_path / "model", rounds, tmp_path, **GRAPHS, **options), reference, rounds
    )


def test_a_cached_prefix_and_a_prompt_in_chunks(tmp_path):
    reference = save_language_model("qwen3", tmp_path / "model")
    long, short = prompts_for(reference, 300, 20)
    rounds = [[long, short], [long[:270] + short]]
    options = {
        "enable_prefix_caching": True,
        "enable_chunked_prefill": True,
        "max_num_batched_tokens": 96,
    }
    results = serve(tmp_path / "model", rounds, tmp_path, **GRAPHS, **options)
    assert_tokens(results, reference, rounds)
    assert results["cached"] == [256]  # two whole blocks


def test_a_lora(tmp_path):
    reference = save_language_model("qwen3", tmp_path / "model")
    settings = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(reference, settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    rounds = [prompts_for(reference, 5, 140, 17)]  # which peft has changed in place
    options = {"adapter": tmp_path / "adapter", "enable_lora": True, "max_loras": 2}
    results = serve(tmp_path / "model", rounds, tmp_path, **GRAPHS, **options)
    assert_tokens(results, adapted, rounds)
    with adapted.disable_adapter():
        assert results["tokens"][0][0] != greedy_tokens(adapted, rounds[0][0])


def test_speculation_from_n_grams(tmp_path):
    # With so few tokens, the model repeats some by chance.
    reference = save_language_model("qwen3", tmp_path / "model", vocab_size=16)
    rounds = [prompts_for(reference, 40, 140, 17)]
    drafts = {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 3,
    }
    results = serve(tmp_path / "model", rounds, tmp_path, **GRAPHS, speculative_config=drafts)
    assert_tokens(results, reference, rounds)
    accepted, drafted = (
        results["counters"][f"vllm:spec_decode_num_{it}_tokens"] for it in ("accepted", "draft")
    )
    assert 0 < accepted < drafted


def in_int8(rows):
    scale = rows.abs().amax(-1, keepdim=True) / 127
    return (rows / scale).round(), scale


def test_int8_weights_and_activations(tmp_path):
    """The twin has the dequantised weights, and rounds each layer's input as the device does."""
    folder = tmp_path / "model"
    # vllm-ascend gives the scales the model's dtype, and the chip takes none in fp16.
    twin = save_language_model("qwen3", folder, torch.bfloat16)
    weights = load_file(folder / "model.safetensors")
    for name, layer in twin.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            integers, scale = in_int8(layer.weight.detach())
            weights[f"{name}.weight"], weights[f"{name}.weight_scale"] = (
                integers.char(),
                scale.bfloat16(),
            )
            layer.weight.data = integers * scale.bfloat16()
            layer.register_forward_pre_hook(lambda _, inputs: torch.mul(*in_int8(*inputs)))
    save_file(weights, folder / "model.safetensors")
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"all": group},
        "ignore": ["lm_head"],
    }
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    rounds = [prompts_for(twin, 5, 140, 17)]
    assert_tokens(serve(folder, rounds, tmp_path, **GRAPHS), twin, rounds)
