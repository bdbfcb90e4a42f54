import torch

from tests.ops.npu.gelu_cases import gelu
from tests.ops.npu.table import Operator, floats


def halves(x, dim):
    return x.unflatten(dim, (2, x.size(dim) // 2)).unbind(dim % x.dim())


def swiglu(x, dim=-1):
    gate, linear = halves(x, dim)
    return gate / (1 + torch.exp(-gate)) * linear


def swiglu_samples(dtype):
    yield {"self": floats(3, 74, dtype=dtype)}
    yield {"self": floats(3, 6, 19, dtype=dtype), "dim": 1}
    yield {"self": floats(2, dtype=dtype)}
    yield {"self": floats(0, 4, dtype=dtype)}
    yield {"self": floats(2, 8209, dtype=dtype), "dim": -2}


def geglu(x, dim=-1, approximate=1, activate_left=False):
    gate, linear = halves(x, dim)[:: 1 if activate_left else -1]
    activated = gelu(gate, "tanh" if approximate else "none")
    return activated * linear, activated


def geglu_samples(dtype):
    yield from swiglu_samples(dtype)
    yield {"self": floats(3, 74, dtype=dtype), "approximate": 0}
    yield {"self": floats(4, 21, dtype=dtype), "dim": 0, "activate_left": True}


def gelu_mul(input, approximate="none"):
    return geglu(input, approximate=approximate == "tanh", activate_left=True)[0]


def gelu_mul_samples(dtype):
    yield {"input": floats(3, 74, dtype=dtype)}
    yield {"input": floats(2, 3, 10, dtype=dtype), "approximate": "tanh"}
    yield {"input": floats(3, 0, dtype=dtype)}


def random_half(sample):
    return torch.randn_like(halves(sample["self"], sample.get("dim", -1))[0])


def swiglu_backward_samples(dtype):
    for sample in swiglu_samples(dtype):
        yield sample | {"grad_output": random_half(sample)}


def swiglu_backward(grad_output, x, dim=-1):
    return torch.func.vjp(lambda x: swiglu(x, dim), x)[1](grad_output)[0]


def geglu_grad_samples(dtype):
    for sample in geglu_samples(dtype):
        yield sample | {"grad_output": random_half(sample), "gelu": random_half(sample)}


def geglu_grad(grad_output, x, gelu, **options):
    return torch.func.vjp(lambda x: geglu(x, **options)[0], x)[1](grad_output)[0]


BAD_SPLIT = [
    ({"dim": 0}, "self must have an even size in dimension 0"),
    ({"dim": 2}, "dim must be between -2 and 1"),
    ({"self": torch.ones(())}, "self must have a dimension"),
]
BAD_GEGLU = [*BAD_SPLIT, ({"approximate": 2}, "approximate must be between 0 and 1")]
BAD_GRAD = ({"grad_output": torch.ones(3, 74)}, "grad_output must have shape")

OPERATORS = [
    Operator("npu_swiglu", swiglu_samples, swiglu, gradients=["self"], bad=BAD_SPLIT),
    Operator(
        "npu_swiglu_backward", swiglu_backward_samples, swiglu_backward, bad=[*BAD_SPLIT, BAD_GRAD]
    ),
    Operator("npu_geglu", geglu_samples, geglu, gradients=["self"], bad=BAD_GEGLU),
    Operator(
        "npu_geglu_grad",
        geglu_grad_samples,
        geglu_grad,
        bad=[*BAD_GEGLU, BAD_GRAD],
        hints={"gelu": torch.zeros(3, 37)},
    ),
    Operator(
        "npu_gelu_mul",
        gelu_mul_samples,
        gelu_mul,
        gradients=["input"],
        bad=[
            ({"approximate": "cubic"}, "approximate must be one of"),
            ({"input": torch.ones(2, 3)}, "input must have an even size"),
        ],
    ),
]
