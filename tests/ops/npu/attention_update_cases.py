import torch

from tests.ops.npu.table import Operator, Typed, floats


def joined(lse, local_out, update_type):
    weights = [torch.where(it.isinf(), 0, it.exp())[:, None] for it in lse]
    total = sum(weights)
    terms = (torch.where(w > 0, w * out, 0) for w, out in zip(weights, local_out, strict=True))
    return sum(terms) / total.clamp(min=1e-300), Typed(total.log()[:, 0], torch.float32)


def samples(dtype):
    def parts(count, rows):
        return {
            "lse": [torch.randn(rows) * 3 for _ in range(count)],
            "local_out": [floats(rows, 24, dtype=dtype) for _ in range(count)],
            "update_type": count % 2,
        }

    yield parts(3, 7)
    yield parts(1, 0)
    without_keys = parts(2, 3)
    without_keys["lse"][0][:2], without_keys["lse"][1][0] = torch.inf, -torch.inf
    without_keys["local_out"][0][:2] = 1e4
    yield without_keys


OPERATORS = [
    Operator(
        "npu_attention_update",
        samples,
        joined,
        bad=[
            ({"lse": lambda s: s["lse"][:2]}, "equally many"),
            ({"lse": lambda s: [it[:3] for it in s["lse"]]}, "lse must have shape"),
            ({"update_type": 2}, "update_type must be between"),
        ],
    )
]
