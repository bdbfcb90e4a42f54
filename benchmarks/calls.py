"""The cost of one call, on 24 elements."""

import torch
import torch.nn.functional as F

from benchmarks.harness import Case, Group, random_tensor

CALLS = {
    # Our kernels, and views.
    "add": lambda x, y: x + y,
    "mul by a number": lambda x, y: x * 2.5,
    "relu": lambda x, y: x.relu(),
    "softmax": lambda x, y: x.softmax(-1),
    "linear": F.linear,
    "clone": lambda x, y: x.clone(),
    "view": lambda x, y: x.view(-1),
    # The bridge, unboxed.
    "sum": lambda x, y: x.sum(1),
    "exp": lambda x, y: x.exp(),
    "fill": lambda x, y: x.fill_(1),
    # The bridge, boxed.
    "cumsum": lambda x, y: x.cumsum(1),
    "atan2": torch.atan2,
    "cat": lambda x, y: torch.cat([x, y]),
    "sort": lambda x, y: x.sort().values,
    "flip": lambda x, y: x.flip(0),
    "tril": lambda x, y: x.tril(),
    "erf": lambda x, y: x.erf(),
    "maximum": torch.maximum,
}


def call_case(label, function):
    def build(device, dtype):
        x, y = (random_tensor((4, 6), device, dtype) for _ in range(2))
        return lambda: [function(x, y)]

    return Case(label, build)


GROUPS = [
    Group("call", "One operator on 24 elements", [call_case(*item) for item in CALLS.items()])
]
