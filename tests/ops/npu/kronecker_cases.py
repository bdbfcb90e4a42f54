import torch

from tests.ops.npu.quant_formulas import rounded
from tests.ops.npu.table import Operator, Typed, floats


def kronecker_quant(x, kronecker_p1, kronecker_p2, clip_ratio=1.0):
    flat = x.flatten(1) @ torch.kron(kronecker_p1.T.contiguous(), kronecker_p2)
    scale = flat.abs().amax(1) * clip_ratio / 7
    return rounded((flat / scale[:, None]).view_as(x), bits=4), Typed(scale, torch.float32)


def samples(dtype):
    for tokens, options in [(3, {}), (2, {"clip_ratio": 0.6})]:
        yield options | {
            "x": floats(tokens, 3, 16, dtype=dtype),
            "kronecker_p1": floats(3, 3, dtype=dtype),
            "kronecker_p2": floats(16, 16, dtype=dtype),
        }


OPERATORS = [
    Operator(
        "npu_kronecker_quant",
        samples,
        kronecker_quant,
        bad=[
            ({"clip_ratio": 0.0}, "clip_ratio"),
            ({"x": lambda s: s["x"][..., :12]}, "multiple of 8"),
        ],
        refused={"dst_type_max": 6.0},
    )
]
