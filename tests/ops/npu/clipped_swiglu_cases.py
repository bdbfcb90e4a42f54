import torch

from tests.ops.npu.table import Operator, floats


def clipped_swiglu(x, group_index=None, dim=-1, alpha=1.702, limit=7.0, bias=1.0, interleaved=True):
    rows = x.flatten(dim).reshape(x.shape[:dim].numel(), x.shape[dim:].numel())
    gate, linear = (rows[:, ::2], rows[:, 1::2]) if interleaved else rows.chunk(2, 1)
    gate = gate.clamp(max=limit)
    out = gate / (1 + torch.exp(-alpha * gate)) * (linear.clamp(-limit, limit) + bias)
    if group_index is not None:
        out[group_index.sum() :] = 0
    return out.reshape(x.chunk(2, dim)[0].shape)


def samples(dtype):
    yield {"x": floats(5, 74, dtype=dtype) * 8}
    yield {"x": floats(3, 4, 5, dtype=dtype), "dim": 1, "interleaved": False, "limit": 0.5}
    yield {
        "x": floats(6, 8, dtype=dtype),
        "group_index": torch.tensor([1, 0, 3]),
        "alpha": 1.0,
        "bias": 0.0,
    }
    yield {"x": floats(0, 8, dtype=dtype)}


OPERATORS = [
    Operator(
        "npu_clipped_swiglu",
        samples,
        clipped_swiglu,
        bad=[({"dim": 0}, "even size"), ({"group_index": torch.tensor([6])}, "group_index")],
    )
]
