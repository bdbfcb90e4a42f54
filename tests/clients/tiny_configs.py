"""A tiny form of any transformers model's default configuration. Only sizes and dropout change."""

import copy
import re

import torch
import transformers

VOCABULARY = 256
LAYERS = 4
# The first pattern that matches a setting's whole name gives its largest value.
LIMITS = {
    r".*vocab_size.*|.*byte_group_vocab|codebook_size|vocab_offset": VOCABULARY,
    r"rotary_dim": 8,
    r"qk_head_dim|mamba_(d_head|head_?dim)": 32,
    r".*head_(dim|size)|d_kv|d_head|dim_head|kv_channels|query_pre_attn_scalar": 16,
    r".*(key_value|kv)_heads|linear_num_key_heads|num_query_groups|n_groups?|o_groups": 2,
    r"num_expert_group|topk_group|num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r".*heads|n_head|heads_per_ngram|split_ngram_parts": 4,
    r".*experts|zero_expert_num": 8,
    r"(mamba_d_ssm|attention_hidden_size)": 128,
    r".*(intermediate|ffn|ff|inner|mlp|feed_forward).*|dff": 32,
    r".*(hidden_size|embd|embed_dim|embedding_(size|dim)).*|d_model|emb_dim|lru_width": 64,
    r".*(rank|state|state_size)|d_rel": 16,
    r".*(window|chunk)(_size|_len|_length)?|index_topk|indexer_budget|local_attention": 8,
    r"depth|conf_num_hidden_layers|num_global_layers": 2,
}
LAYER_COUNTS = r"(num_(hidden_|decoder_|encoder_)?|n_|decoder_|encoder_)layers?"
# What the rules above leave inconsistent, or the defaults leave unset.
HYBRID = ["mamba", "attention"] * 2
QSA = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
QSA |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": LAYERS},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64},
    },
    "deepseek_v2": EXPERTS,
    "dots1": EXPERTS | {"first_k_dense_replace": 1},
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 64, "adapter_out_dim": 64},
        "audio_config": {"adapter_input_size": 64, "adapter_output_size": 64},
    },
    "falcon_h1": {"mamba_d_head": 32},
    "gemma3n_text": {"intermediate_size": 32},
    "granitemoehybrid": {"layer_types": HYBRID, "num_hidden_layers": LAYERS},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 32},
    "ministral": {"head_dim": 16},
    "musicgen": {"num_codebooks": 1, "decoder_start_token_id": 2},
    "musicgen_melody": {"num_codebooks": 1, "decoder_start_token_id": 2},
    "qwen4_exp": {"text_config": QSA},
    "qwen4_exp_text": QSA,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "rwkv": {"attention_hidden_size": 64},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
}


def shrunk(settings, cuts_layers):
    tiny = {}
    for name, value in settings.items():
        if name in ("id2label", "label2id"):
            pass
        elif isinstance(value, dict):
            value = shrunk(value, cuts_layers)
        elif re.fullmatch(r".*token_(id|index)", name) and value is not None:
            value = value if type(value) is int and value < 3 else VOCABULARY - 1 - len(name) % 8
        elif str(name).endswith(("dropout", "dropout_prob")) and type(value) is float:
            value = 0.0  # the two devices would draw differently
        elif type(value) is int and not re.fullmatch(LAYER_COUNTS, name):
            limits = (
                limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, str(name))
            )
            value = min(value, next(limits, value))
        tiny[name] = value
    if "qk_nope_head_dim" in settings and settings.get("head_dim") not in (
        None,
        settings.get("qk_rope_head_dim", 64),
    ):
        tiny["head_dim"] = tiny["qk_nope_head_dim"] + 16
    for prefix in ("", "swa_"):
        heads, shared = f"{prefix}num_attention_heads", f"{prefix}num_key_value_heads"
        if shared in settings and settings[shared] in (None, settings.get(heads)):
            tiny[shared] = tiny.get(heads)
    return with_fewer_layers(tiny) if cuts_layers else tiny


def with_fewer_layers(settings):
    """Keeps the first layers, and one of each later kind."""
    for name, count in settings.copy().items():
        if not re.fullmatch(LAYER_COUNTS, str(name)) or type(count) is not int or count <= LAYERS:
            continue
        lists = {k: v for k, v in settings.items() if isinstance(v, list) and len(v) == count}
        kinds = [str([each[layer] for each in lists.values()]) for layer in range(count)]
        kept = sorted(
            {*range(LAYERS), *map(kinds.index, kinds), count - 1} if lists else range(LAYERS)
        )
        settings |= {k: [each[layer] for layer in kept] for k, each in lists.items()}
        settings[name] = len(kept)
    return settings


def merged(settings, changes):
    return settings | {
        name: merged(settings.get(name) or {}, value) if isinstance(value, dict) else value
        for name, value in changes.items()
    }


def tiny_model(kind, cuts_layers):
    """Raises if no small model comes of it."""
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[kind]]
    is_decoder_alone = kind.startswith("musicgen")
    config_class = (
        model_class.config_class if is_decoder_alone else transformers.CONFIG_MAPPING[kind]
    )
    build = (
        model_class._from_config
        if is_decoder_alone
        else transformers.AutoModelForCausalLM.from_config
    )
    settings = merged(shrunk(config_class().to_dict(), cuts_layers), CHANGES.get(kind, {}))
    config = config_class.from_dict(settings | {"is_decoder": True})
    with torch.device("meta"):
        size = build(copy.deepcopy(config)).num_parameters()
    if size > 60_000_000:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    return build(config, dtype=torch.float32)
