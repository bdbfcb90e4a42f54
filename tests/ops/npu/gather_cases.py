"""Taking slices by index, and the gradient of repeating them."""

import torch

from tests.ops.npu.table import Operator, floats, int32


def gather_samples(dtype):
    yield {"input": floats(5, 19, dtype=dtype), "index": torch.tensor([[4, 0, 4], [1, 4, 0]])}
    yield {"input": floats(7, dtype=dtype), "index": int32([6] * 300)}
    yield {"input": floats(3, 2, 5, dtype=dtype), "index": torch.tensor(2)}
    yield {"input": floats(0, 3, dtype=dtype), "index": int32([])}


def repeat_backward(grad, x, repeats, dim=None):
    return torch.func.vjp(lambda x: x.repeat_interleave(repeats, dim), x)[1](grad)[0]


def repeat_sample(dtype, shape, repeats, dim):
    x = floats(*shape, dtype=dtype)
    grad = torch.randn_like(x.repeat_interleave(repeats, dim))
    return {"grad": grad, "self": x, "repeats": repeats, "dim": dim}


def even_samples(dtype):
    for case in [((3, 5), 4, 0), ((2, 3, 7), 33, -2), ((2, 3), 2, None), ((2, 3), 0, 1)]:
        yield repeat_sample(dtype, *case)


def uneven_samples(dtype):
    yield repeat_sample(dtype, (3, 5), torch.tensor([5, 0, 7]), 0)
    yield repeat_sample(dtype, (2, 2), int32([1, 2, 40, 3]), None)
    yield repeat_sample(dtype, (2, 3), torch.tensor([3]), -1)
    yield repeat_sample(dtype, (2, 3), torch.tensor(0), 1)


BAD_REPEATS = [({"dim": 2}, "dim must be between"), ({"dim": 1}, "grad must have shape")]

OPERATORS = [
    Operator(
        "npu_gather_sparse_index",
        gather_samples,
        lambda input, index: input[index],
        gradients=["input"],
        bad=[
            ({"index": int32([5])}, "index must be between 0 and 4, but got 5"),
            ({"index": int32([-1])}, "index must be between"),
        ],
    ),
    Operator(
        "repeat_interleave_backward_int",
        even_samples,
        repeat_backward,
        bad=[*BAD_REPEATS, ({"repeats": 3}, "repeats must turn 3 slices into the 12")],
    ),
    Operator(
        "repeat_interleave_backward_tensor",
        uneven_samples,
        repeat_backward,
        bad=[
            *BAD_REPEATS,
            ({"repeats": int32([5, 1, 7])}, "repeats must add up to the 12"),
            ({"repeats": int32([6, -1, 7])}, "repeats must be between"),
        ],
    ),
]
