"""Attention to chosen blocks."""

from itertools import accumulate

import torch

from tests.ops.npu.attention_formulas import (
    attend,
    attend_each,
    from_heads,
    gradients,
    hiding,
    slices,
    to_heads,
    triangle,
    widened,
)
from tests.ops.npu.table import Operator, Typed, floats, int32

HEADS, KEY_HEADS = 4, 2
OPERANDS = ("query", "key", "value")


def operands(dtype, layout, batch, queries, keys):
    shapes = [(HEADS, queries, 11), (KEY_HEADS, keys, 11), (KEY_HEADS, keys, 9)]
    tensors = [from_heads(floats(batch, *shape, dtype=dtype), layout) for shape in shapes]
    return dict(zip(OPERANDS, tensors, strict=True)) | {"scale_value": 0.4}


def block_samples(dtype):
    for layout, batch, queries, keys in (("TND", 1, 39, 150), ("BNSD", 3, 37, 110)):
        yield operands(dtype, layout, batch, queries, keys) | {
            "block_sparse_mask": (torch.rand(3, HEADS, 8, 16) < 0.5).to(torch.int8),
            "block_shape": [5, 7],
            "q_input_layout": layout,
            "kv_input_layout": layout,
            "num_key_value_heads": KEY_HEADS,
            "actual_seq_lengths": [36, 0, 1],
            "actual_seq_lengths_kv": [109, 3, 38],
        }


def block_sparse(query, key, value, block_sparse_mask, block_shape, q_input_layout, **options):
    q = to_heads(query, q_input_layout, HEADS)
    k, v = (to_heads(x, q_input_layout, KEY_HEADS) for x in (key, value))
    lengths = options["actual_seq_lengths"], options["actual_seq_lengths_kv"]
    is_packed = q_input_layout == "TND"
    places = [slices(accumulate(x)) if is_packed else [slice(0, n) for n in x] for x in lengths]
    seen = torch.kron(block_sparse_mask.contiguous(), torch.ones(block_shape, dtype=torch.int8))

    def sequences():
        for i, (rows, cols) in enumerate(zip(*places, strict=True)):
            b, bias = (
                0 if is_packed else i,
                hiding(seen[i, :, : lengths[0][i], : lengths[1][i]] == 0),
            )
            yield b, rows, k[b, :, cols], v[b, :, cols], options["scale_value"], bias

    out, largest, total = attend_each(q, v.size(3), sequences())
    log_sum = from_heads(largest + total.log(), q_input_layout)
    return from_heads(out, q_input_layout), Typed(log_sum, torch.float32)


def block_backward_samples(dtype):
    for sample in block_samples(dtype):
        out, log_sum = block_sparse(**widened(sample))
        saved = {"attention_out": out.to(dtype), "softmax_lse": log_sum.exact.float()}
        yield sample | saved | {"d_out": floats(*out.shape, dtype=dtype)}


def select_samples(dtype):
    sample = operands(dtype, "TND", 1, 23, 61) | {
        "topk_indices": int32(torch.rand(23, KEY_HEADS, 3).argsort()[..., :2]),
        "head_num": HEADS,
        "select_block_size": 8,
        "select_block_count": 2,
        "actual_seq_qlen": [22, 23],
        "actual_seq_kvlen": [40, 61],
    }
    yield sample
    yield sample | {"atten_mask": triangle()}


def select(query, key, value, topk_indices, scale_value, actual_seq_qlen, actual_seq_kvlen, **more):
    size, results = more["select_block_size"], []
    for rows, cols in zip(slices(actual_seq_qlen), slices(actual_seq_kvlen), strict=True):
        for position, token in enumerate(range(rows.start, rows.stop)):
            for head in range(HEADS):
                own = head * KEY_HEADS // HEADS
                chosen = (topk_indices[token, own, :, None] * size + torch.arange(size)).flatten()
                chosen = chosen[
                    chosen < (position + 1 if "atten_mask" in more else cols.stop - cols.start)
                ]
                keys, values = (x[cols, own][chosen][None] for x in (key, value))
                results.append(attend(query[token, head].view(1, 1, -1), keys, values, scale_value))
    out, *statistics = (
        torch.cat(x).view(len(query), HEADS, -1) for x in zip(*results, strict=True)
    )
    return out, *(Typed(x.expand(-1, -1, 8), torch.float32) for x in statistics)


def select_backward_samples(dtype):
    for sample in select_samples(dtype):
        out, largest, total = select(**widened(sample))
        yield sample | {
            "grad": floats(*out.shape, dtype=dtype),
            "attention_out": out.to(dtype),
            "softmax_max": largest.exact.float().contiguous(),
            "softmax_sum": total.exact.float().contiguous(),
        }


BAD_BLOCKS = [
    ({"block_shape": [2, 7]}, "block_sparse_mask, of shape .* does not cover"),
    ({"block_shape": [0, 7]}, "block_shape must be between"),
    ({"actual_seq_lengths": [36, 3, 1]}, "actual_seq_lengths must be between"),
    ({"kv_input_layout": "BNSD"}, "kv_input_layout must be"),
]
BAD_CHOICES = [
    ({"topk_indices": lambda s: s["topk_indices"] + 3}, "topk_indices must be between"),
    ({"select_block_count": 3}, "topk_indices must have shape"),
]
# The backward pass starts from the rounded result.
FORWARD = {"gradients": OPERANDS, "gradient_roundings": 4}

OPERATORS = [
    Operator(
        "npu_block_sparse_attention",
        block_samples,
        block_sparse,
        **FORWARD,
        bad=BAD_BLOCKS,
        hints={"inner_precise": 0, "softmax_lse_flag": 1},
    ),
    Operator(
        "npu_block_sparse_attention_backward",
        block_backward_samples,
        lambda d_out, **arguments: gradients(block_sparse, arguments, OPERANDS, d_out),
        result_roundings=4,
        bad=BAD_BLOCKS,
    ),
    Operator("npu_nsa_select_attention", select_samples, select, **FORWARD, bad=BAD_CHOICES),
    Operator(
        "npu_nsa_select_attention_grad",
        select_backward_samples,
        lambda grad, **arguments: gradients(select, arguments, OPERANDS, grad),
        result_roundings=4,
        bad=BAD_CHOICES,
    ),
]
