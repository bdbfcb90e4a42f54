"""Pretrained models, downloaded on first use and loaded straight onto the device."""

import pytest
import torch
import transformers

from tests.clients.jobs import relative_error, run_example
from tests.clients.observe import ATTENTION, assert_ran, observe

PROMPT = "The history of the printing press"


def load(kind, name, device, dtype=torch.float32, **options):
    model = kind.from_pretrained(
        name, device_map=device, dtype=dtype, use_safetensors=True, **options
    )
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {(device, dtype)}
    return model


def test_the_example_prints_the_text_that_the_cpu_generates():
    lines, seen = run_example("generate.py", PROMPT)
    assert_ran(seen)
    expected, seen = run_example("generate.py", PROMPT, "--device=cpu")
    assert seen["allocations"] == 0
    assert lines == expected
    assert len(" ".join(lines)) > len(PROMPT) + 20


def text():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    return tokenizer(PROMPT, return_tensors="pt"), {}


def sound():
    """Two seconds of a rising tone, which Whisper describes in words."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    time = torch.arange(32000) / 16000
    wave = torch.sin(2 * torch.pi * (200 + 150 * time) * time).numpy()
    return extractor(wave, sampling_rate=16000, return_tensors="pt"), {"language": "en"}


def generate(model, inputs, options):
    inputs = {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
    }
    return model.generate(
        **inputs,
        **options,
        min_new_tokens=12,
        max_new_tokens=12,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
    )


@pytest.mark.parametrize(
    ("kind", "name", "prepare"),
    [
        (transformers.AutoModelForCausalLM, "distilbert/distilgpt2", text),
        (transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny", sound),
    ],
    ids=["distilgpt2", "whisper"],
)
def test_gives_the_greedy_tokens_of_the_cpu_and_runs_in_fp16(kind, name, prepare):
    inputs, options = prepare()
    expected = generate(load(kind, name, "cpu"), inputs, options)

    with observe() as seen:
        actual = generate(load(kind, name, "npu"), inputs, options)
    assert_ran(seen)
    assert actual.sequences.device.type == "npu"
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4

    model = load(kind, name, "npu", torch.float16, attn_implementation="flash_attention_2")
    with observe() as seen:
        half = generate(model, inputs, options)
    assert_ran(seen, ATTENTION)
    assert half.sequences.shape == expected.sequences.shape
    assert torch.stack(half.logits).isfinite().all()
    # Only the first step is sure to have had the same input.
    assert relative_error(half.logits[0], expected.logits[0]) < 0.02
