import math

import torch

from tests.ops.npu.table import Operator, floats


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + torch.erf(x / math.sqrt(2))) / 2


def gelu_samples(dtype):
    yield {"self": floats(3, 37, dtype=dtype)}
    yield {"self": floats(2, 5, 19, dtype=dtype), "approximate": "tanh"}
    yield {"self": floats(0, 4, dtype=dtype)}


def gelu_backward(grad_output, x, approximate="none"):
    return torch.func.vjp(lambda x: gelu(x, approximate), x)[1](grad_output)[0]


def gelu_backward_samples(dtype):
    for sample in gelu_samples(dtype):
        yield sample | {"grad_output": torch.randn_like(sample["self"])}


def fast_gelu(x):
    return x / (1 + torch.exp(-1.702 * x))


def fast_gelu_samples(dtype):
    for shape in [(3, 37), (2, 5, 19), (0, 4)]:
        yield {"self": 3 * floats(*shape, dtype=dtype)}


def fast_gelu_backward(grad, x):
    return torch.func.vjp(fast_gelu, x)[1](grad)[0]


def fast_gelu_backward_samples(dtype):
    for sample in fast_gelu_samples(dtype):
        yield sample | {"grad": torch.randn_like(sample["self"])}


BAD_DTYPE = [({"self": lambda sample: sample["self"].int()}, "self must have dtype")]
BAD_GELU = [*BAD_DTYPE, ({"approximate": "cubic"}, "approximate must be one of")]

OPERATORS = [
    Operator("npu_gelu", gelu_samples, gelu, gradients=["self"], bad=BAD_GELU),
    Operator("npu_gelu_backward", gelu_backward_samples, gelu_backward, bad=BAD_GELU),
    Operator("npu_fast_gelu", fast_gelu_samples, fast_gelu, gradients=["self"], bad=BAD_DTYPE),
    Operator("fast_gelu", fast_gelu_samples, fast_gelu, gradients=["self"], bad=BAD_DTYPE),
    Operator(
        "npu_fast_gelu_backward",
        fast_gelu_backward_samples,
        fast_gelu_backward,
        bad=[*BAD_DTYPE, ({"grad": torch.ones(3)}, "grad must have shape")],
    ),
]
