"""ATB's attention operators, which write to `out`."""

from itertools import accumulate

import torch

from tests.ops.npu.attention_formulas import attend, block_table, gathered, slices, triangle
from tests.ops.npu.table import Host, Operator, floats, int32

BLOCK, BLOCKS = 16, 24


def common(dtype, tokens, heads, key_heads, width, value_width):
    return {
        "query": floats(tokens, heads, width, dtype=dtype),
        "num_heads": heads,
        "num_kv_heads": key_heads,
        "scale_value": width**-0.5,
        "out": floats(tokens, heads, value_width, dtype=dtype),
    }


def unmasked_samples(dtype):
    sample = common(dtype, 40, 4, 2, 12, 7) | {
        "key": floats(40, 2, 12, dtype=dtype),
        "value": floats(40, 2, 7, dtype=dtype),
        "seq_len": Host(int32([33, 0, 1, 6])),
    }
    yield sample
    yield {n: v.flatten(1) if torch.is_tensor(v) else v for n, v in sample.items()}


def masked_samples(dtype):
    mask = triangle(35) * (1 if dtype == torch.bfloat16 else -10000)
    return [sample | {"mask": mask.to(dtype)} for sample in unmasked_samples(dtype)]


def self_attention(
    query, key, value, seq_len, scale_value, num_heads, num_kv_heads, out, mask=None
):
    q, result = (x.view(len(x), num_heads, -1).transpose(0, 1) for x in (query, out))
    k, v = (x.view(len(x), num_kv_heads, -1).transpose(0, 1) for x in (key, value))
    for rows, length in zip(slices(accumulate(seq_len.tolist())), seq_len, strict=True):
        bias = 0 if mask is None else (mask[:length, :length] != 0) * -1e9
        result[:, rows] = attend(q[:, rows], k[:, rows], v[:, rows], scale_value, bias)[0]


def paged_call(dtype, heads, key_heads, width, tokens=4):
    lengths = [170, 1, 0, 48]
    return common(dtype, tokens, heads, key_heads, width, width) | {
        "key_cache": floats(BLOCKS, BLOCK, key_heads, width, dtype=dtype),
        "value_cache": floats(BLOCKS, BLOCK, key_heads, width, dtype=dtype),
        "block_table": block_table(lengths, BLOCK, BLOCKS),
        "context_lens": Host(int32(lengths)),
    }


def paged_samples(dtype):
    for shape in [(4, 2, 19), (3, 3, 64), (8, 2, 128), (7, 1, 83)]:
        yield paged_call(dtype, *shape)


def splitfuse_samples(dtype):
    yield paged_call(dtype, 4, 2, 19, tokens=24) | {
        "seq_len": Host(int32([21, 1, 0, 2])),
        "mask": floats(24, 170, dtype=dtype),
    }


def latent_samples(dtype):
    sample = paged_call(dtype, 5, 1, 40)
    del sample["value_cache"]
    yield sample | {"mla_vheadsize": 33, "out": floats(4, 5, 33, dtype=dtype)}


def quantized_samples(dtype):
    def int8_like(tensor):
        return torch.randint(-128, 128, tensor.shape, dtype=torch.int8)

    sample = paged_call(dtype, 4, 2, 19)
    sample |= {name: int8_like(sample[name]) for name in ("key_cache", "value_cache")}
    scales = {name: torch.rand(2 * 19) / 50 for name in ("k_descale", "v_descale")}
    yield sample | scales | {"quant_type": 1, "outdata_type": -1}
    scales = {"k_descale": torch.rand(4) / 4000, "v_descale": torch.rand(4)}
    code = {torch.float16: 1, torch.bfloat16: 27}.get(dtype, -1)
    yield (
        sample
        | scales
        | {"quant_type": 3, "outdata_type": code, "query": int8_like(sample["query"])}
    )


def paged_attention(query, key_cache, block_table, context_lens, scale_value, out, **options):
    get = options.get
    q, key_cache, factor = query.double().transpose(0, 1), key_cache.double(), 1
    value_cache = get("value_cache", key_cache[..., : get("mla_vheadsize")]).double()
    if get("quant_type") == 1:
        key_cache = key_cache * get("k_descale").view(key_cache.shape[2:])
        value_cache = value_cache * get("v_descale").view(value_cache.shape[2:])
    if get("quant_type") == 3:
        scale_value, factor = (
            scale_value * get("k_descale").view(-1, 1, 1),
            get("v_descale").view(-1, 1, 1),
        )
    counts = get("seq_len", torch.ones_like(context_lens)).tolist()
    for rows, blocks, length in zip(
        slices(accumulate(counts)), block_table, context_lens.tolist(), strict=True
    ):
        k, v = (gathered(x.transpose(1, 2), blocks, length) for x in (key_cache, value_cache))
        bias = get("mask")[rows, :length] if "mask" in options else 0
        out[rows] = (attend(q[:, rows], k, v, scale_value, bias)[0] * factor).transpose(0, 1)


BAD_OUT = [({"out": lambda s: s["out"][1:]}, "out must have shape")]
BAD_PACKED = [*BAD_OUT, ({"seq_len": Host(int32([33, 8]))}, "seq_len must be between 0 and 7")]
BAD_TABLES = [
    ({"block_table": lambda s: s["block_table"] - BLOCKS}, "block_table must be between"),
    ({"context_lens": Host(int32([193, 1, 0, 1]))}, "context_lens must be between 0 and 192"),
    ({"context_lens": Host(int32([170, 17, 0, 1]))}, "block_table must be between"),
    ({"num_kv_heads": 4}, "must have 4 heads"),
]
BAD_PAGED = [*BAD_OUT, *BAD_TABLES]

OPERATORS = [
    Operator(
        "_npu_flash_attention",
        masked_samples,
        self_attention,
        bad=[*BAD_PACKED, ({"mask": torch.zeros(9, 9)}, "does not cover")],
    ),
    Operator("_npu_flash_attention_unpad", unmasked_samples, self_attention, bad=BAD_PACKED),
    Operator(
        "_npu_flash_attention_unpad_v2",
        unmasked_samples,
        self_attention,
        bad=BAD_PACKED,
        hints={"kernel_type": 2},
    ),
    Operator(
        "_npu_paged_attention",
        paged_samples,
        paged_attention,
        bad=BAD_PAGED,
        hints={"workspace": torch.zeros(8, dtype=torch.uint8)},
    ),
    Operator(
        "_npu_paged_attention_get_workspace",
        paged_samples,
        lambda **_: torch.empty(0, dtype=torch.uint8),
        bad=BAD_TABLES,
    ),
    Operator("_npu_paged_attention_splitfuse", splitfuse_samples, paged_attention, bad=BAD_PAGED),
    Operator(
        "_npu_paged_attention_mla",
        latent_samples,
        paged_attention,
        bad=[*BAD_PAGED, ({"mla_vheadsize": 41}, "mla_vheadsize must be between")],
    ),
    Operator(
        "_npu_paged_attention_quant",
        quantized_samples,
        paged_attention,
        bad=[*BAD_PAGED, ({"quant_type": 2}, "quant_type must be 1 or 3")],
    ),
]
