from itertools import accumulate

import torch
import torch.nn.functional as F

import torch_npu
from tests.fuzz.draws import fuzzed
from tests.ops.npu.attention_formulas import (
    UNLIMITED,
    attend,
    band,
    from_heads,
    gathered,
    hiding,
    slices,
    to_heads,
    triangle,
)
from tests.ops.npu.attention_training_cases import kept_bits

# A softmax's gradient is a difference of terms of about this size.
TERMS = [1.0]


def heads_of(draw):
    key_heads = draw.integer(1, 2)
    return key_heads * draw.choice([1, 1, 2, 3, 7]), key_heads


def lengths_of(draw, heads):
    """Half of the cases are square, and span several blocks of keys."""
    if draw.flag():
        return [draw.integer(90, 90 + 300 // heads)] * 2
    return draw.sizes(530, 400, volume=120_000 // heads)


def window_of(draw, mode, queries, keys):
    """The band may lie wholly on one side of the diagonal."""
    if mode not in (0, 4) or (mode == 0 and draw.flag()):
        return UNLIMITED, UNLIMITED
    longest = max(queries, keys)
    before, after = draw.size(longest, 0), draw.choice([0, draw.size(longest, 0)])
    shift = draw.choice([0, 0, 0, draw.integer(-longest, longest)])
    return before + shift, after - shift


@fuzzed
def test_scaled_dot_product_attention(draw):
    (heads, key_heads), batch = heads_of(draw), draw.integer(1, 2)
    queries, keys = lengths_of(draw, heads * batch)
    width, value_width = draw.size(80), draw.size(80)
    options = {"enable_gqa": True, "scale": draw.choice([None, 0.1])}
    mask_shape = [draw.choice([size, 1]) for size in (batch, heads, queries)] + [keys]
    mask = draw.choice([None, None, torch.rand(mask_shape) < 0.7, draw.floats(*mask_shape)])
    is_causal = mask is None and draw.flag()

    def attention(*operands):
        own = mask
        if mask is not None and operands[0].is_npu:
            own = draw.on_device(mask[0] if mask_shape[0] == 1 and draw.flag() else mask)
        elif mask is not None and mask.is_floating_point():
            own = mask.double()
        return F.scaled_dot_product_attention(*operands, own, is_causal=is_causal, **options)

    draw.compare(
        attention,
        draw.floats(batch, heads, queries, width),
        draw.floats(batch, key_heads, keys, width),
        draw.floats(batch, key_heads, keys, value_width),
        gradients=draw.choice([True, True, False]),
        saves_rounded=True,
        terms=TERMS,
    )


@fuzzed
def test_fusion_attention(draw):
    layout = draw.choice(["BNSD", "BSND", "BSH", "SBH", "TND"])
    (heads, key_heads), count = heads_of(draw), draw.choice([1, 1, 2, 3])
    mode, width = draw.choice([4, 0, 4, 1, 2, 3]), draw.size(40)
    is_packed = layout == "TND"
    if is_packed:
        lengths = [lengths_of(draw, heads * count) for _ in range(count)]
        ends = [list(accumulate(side)) for side in zip(*lengths, strict=True)]
        options = {"actual_seq_qlen": ends[0], "actual_seq_kvlen": ends[1]}
        places = [(0, *pair) for pair in zip(*map(slices, ends), strict=True)]
        batch, queries, keys = 1, ends[0][-1], ends[1][-1]
    else:
        batch, (queries, keys), options = count, lengths_of(draw, heads * count), {}
        places = [(entry, slice(0, queries), slice(0, keys)) for entry in range(batch)]
    before, after = window_of(draw, mode, queries, keys)
    mask = triangle() if mode >= 2 else torch.rand(queries, keys) < draw.choice([0, 0.3])
    keep, scale = draw.choice([1, 1, 0.8]), width**-0.5
    options |= {"atten_mask": mask.npu(), "sparse_mode": mode, "scale": scale, "keep_prob": keep}
    options |= {"pre_tockens": before, "next_tockens": after, "seed": 7, "offset": 4}

    operands = {
        "query": from_heads(draw.floats(batch, heads, queries, width), layout),
        "key": from_heads(draw.floats(batch, key_heads, keys, width), layout),
        "value": from_heads(draw.floats(batch, key_heads, keys, draw.size(40)), layout),
    }
    if not is_packed and draw.flag():
        operands["pse"] = draw.floats(
            draw.choice([batch, 1]), heads, draw.choice([queries, 1]), keys
        )
    if draw.flag():
        operands["sink"] = torch.randn(heads)

    def fused(*tensors):
        given = dict(zip(operands, tensors, strict=True))
        return torch_npu.npu_fusion_attention(
            **given, head_num=heads, input_layout=layout, **options
        )[0]

    def formula(*tensors):
        given = dict(zip(operands, tensors, strict=True))
        q = to_heads(given["query"], layout, heads)
        k, v = (to_heads(given[name], layout, key_heads) for name in ("key", "value"))
        shapes = [
            (heads, rows.stop - rows.start, cols.stop - cols.start) for _, rows, cols in places
        ]
        counts = [heads * rows * cols for _, rows, cols in shapes]
        kept = kept_bits(sum(counts), 1 - keep, 7, 4).split(counts) if keep < 1 else None
        parts = []
        for index, ((entry, rows, cols), shape) in enumerate(zip(places, shapes, strict=True)):
            hidden = band(*shape[1:], mode, before, after)
            bias = hiding(hidden | mask[: shape[1], : shape[2]] if mode < 2 else hidden)
            if "pse" in given:
                bias = bias + given["pse"][entry % len(given["pse"])] * scale
            factors = 1 if kept is None else kept[index].view(shape).double() / keep
            own = q[entry, :, rows], k[entry, :, cols], v[entry, :, cols]
            parts.append(attend(*own, scale, bias, given.get("sink"), factors)[0])
        return from_heads(torch.cat(parts, 1)[None] if is_packed else torch.stack(parts), layout)

    # The gradient of a sink, and of a pse with one row, sums over the queries.
    terms = [queries**0.5 if len(operands) > 3 else 1.0]
    draw.compare(fused, *operands.values(), formula=formula, saves_rounded=True, terms=terms)


@fuzzed
def test_inference_attention(draw):
    """Prompts and decoding, from a paged cache or a plain one."""
    (heads, key_heads), batch = heads_of(draw), draw.integer(1, 3)
    width, block, mode = draw.size(140), draw.size(130), draw.choice([0, 3, 4])
    queries = [draw.choice([1, draw.integer(1, 5), draw.size(70)]) for _ in range(batch)]
    keys = [rows + draw.size(300, 0) for rows in queries]
    before, after = window_of(draw, mode, max(queries), max(keys)) if mode else (UNLIMITED,) * 2
    options = {"num_heads": heads, "num_key_value_heads": key_heads, "scale": width**-0.5}
    options |= {"sparse_mode": mode, "pre_tokens": before, "next_tokens": after}
    options |= {"input_layout": "TND", "actual_seq_lengths": list(accumulate(queries))}
    if mode:
        options["atten_mask"] = triangle().npu()
    if is_paged := draw.flag():
        pages = -(-max(keys) // block)
        table = torch.randperm(batch * pages).view(batch, pages).int()
        options |= {"block_table": table.npu(), "block_size": block, "actual_seq_lengths_kv": keys}
        layout = draw.choice(["BSH", "BNSD"])
        caches = [
            from_heads(draw.floats(batch * pages, key_heads, block, width), layout) for _ in "kv"
        ]
    else:
        options["actual_seq_lengths_kv"] = list(accumulate(keys))
        caches = [draw.floats(sum(keys), key_heads, width) for _ in "kv"]

    def formula(query, *stored):
        parts = []
        for index, own in enumerate(query.split(queries)):
            if is_paged:
                whole = (to_heads(cache, layout, key_heads) for cache in stored)
                k, v = (gathered(cache, table[index], keys[index]) for cache in whole)
            else:
                k, v = (cache.split(keys)[index].transpose(0, 1) for cache in stored)
            bias = hiding(band(len(own), keys[index], mode, before, after))
            parts.append(attend(own.transpose(0, 1), k, v, width**-0.5, bias)[0])
        return torch.cat(parts, 1).transpose(0, 1)

    draw.compare(
        lambda *operands: torch_npu.npu_fused_infer_attention_score(*operands, **options)[0],
        draw.floats(sum(queries), heads, width),
        *caches,
        formula=formula,
        gradients=False,
        terms=TERMS,
    )


@fuzzed
def test_paged_decoding(draw):
    key_heads, group, width, block = draw.size(4), draw.size(9), draw.size(140), draw.size(70)
    lengths = [draw.size(4 * block) for _ in range(draw.size(3))]
    table = torch.randperm(4 * len(lengths)).view(-1, 4).int()

    def fused(query, *caches):
        out = torch.empty(query.shape, dtype=query.dtype, device="npu")
        heads = key_heads, key_heads * group
        torch_npu._npu_paged_attention(
            query, *caches, *heads, width**-0.5, table.npu(), torch.tensor(lengths), out
        )
        return out

    def formula(query, *caches):
        rows = []
        for own, blocks, length in zip(query, table, lengths, strict=True):
            k, v = (gathered(cache.transpose(1, 2), blocks, length) for cache in caches)
            rows.append(attend(own[:, None], k, v, width**-0.5)[0][:, 0])
        return torch.stack(rows)

    caches = [draw.floats(table.numel(), block, key_heads, width) for _ in "kv"]
    query = draw.floats(len(lengths), key_heads * group, width)
    draw.compare(fused, query, *caches, formula=formula, gradients=False, terms=TERMS)
