"""Random models of two layers. Their heads have the widths that the chip's kernels take."""

import tokenizers
import torch
import transformers

VOCABULARY = 512
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    # Large enough that a token depends on its context.
    "initializer_range": 0.05,
}
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
SETTINGS = {
    "qwen3": {"head_dim": 128},
    "qwen3_moe": EXPERTS | {"head_dim": 128, "num_experts": 4, "norm_topk_prob": True},
    "deepseek_v3": EXPERTS
    | {
        "num_key_value_heads": 4,
        "q_lora_rank": 128,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    "qwen3_next": EXPERTS
    | {
        "head_dim": 256,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 4,
        "shared_expert_intermediate_size": 128,
        # Every token goes to every expert. In bf16, a close choice would go either way.
        "num_experts_per_tok": 4,
    },
}
# The chip's gated delta rule takes only bf16.
DTYPES = {"qwen3_next": torch.bfloat16}


def save_language_model(kind, folder, dtype=torch.float16, **changes):
    """Returns the same model in fp32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | SETTINGS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.to(DTYPES.get(kind, dtype)).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def save_vision_language_model(folder):
    """A Qwen3-VL whose last tokens mark images. Returns it in fp32, and its processor."""
    torch.manual_seed(0)
    marks = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    words = [*map(str, range(VOCABULARY - len(marks))), *marks]
    kinds = ["vision_start", "image", "vision_end", "video"]
    rotary = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    sizes = {"depth": 2, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}
    config = transformers.Qwen3VLConfig(
        text_config=COMMON | {"head_dim": 128, "rope_parameters": rotary},
        vision_config=sizes | {"out_hidden_size": 256, "deepstack_visual_indexes": [0]},
        **{f"{kind}_token_id": words.index(it) for kind, it in zip(kinds, marks, strict=True)},
    )
    kind = transformers.Qwen3VLForConditionalGeneration
    kind(config).half().save_pretrained(folder)
    table = tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="0")
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16, min_pixels=64 * 64, max_pixels=128 * 128),
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(table), additional_special_tokens=marks
        ),
        transformers.Qwen3VLVideoProcessor(),
    )
    processor.save_pretrained(folder)
    return kind.from_pretrained(folder, dtype=torch.float32), processor
