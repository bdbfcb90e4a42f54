"""Our errors against float64 are within twice those of PyTorch's CPU kernels in the same dtype."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import each_float, random

pytestmark = pytest.mark.kernels
CASES = {
    "linear": (F.linear, [(70, 1500), (90, 1500), (90,)]),
    "decoding": (F.linear, [(2, 2000), (300, 2000)]),
    "few rows": (torch.mm, [(2, 2000), (2000, 300)]),
    "bmm": (torch.bmm, [(3, 50, 200), (3, 200, 60)]),
    "attention": (
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
        [(1, 2, 300, 64)] * 3,
    ),
    "conv": (F.conv2d, [(2, 8, 12, 12), (6, 8, 3, 3), (6,)]),
    "layer_norm": (lambda x, *p: F.layer_norm(x, [500], *p), [(200, 500), (500,), (500,)]),
    "rms_norm": (lambda x, w: F.rms_norm(x, [500], w, 1e-5), [(200, 500), (500,)]),
    "softmax": (lambda x: x.softmax(-1), [(50, 3000)]),
    "log_softmax": (lambda x: x.log_softmax(-1), [(50, 3000)]),
    "gelu": (F.gelu, [(20_000,)]),
    "tanh gelu": (lambda x: F.gelu(x, approximate="tanh"), [(20_000,)]),
    "silu": (F.silu, [(20_000,)]),
}


@each_float
@pytest.mark.parametrize(("function", "shapes"), CASES.values(), ids=CASES)
def test_error_is_within_twice_the_cpu_s(function, shapes, dtype):
    def results(device, dtype):
        operands = [x.to(device, dtype, copy=True).requires_grad_() for x in values]
        output = function(*operands)
        found = [output, *torch.autograd.grad(output, operands, grad.to(output))]
        return [x.detach().cpu().double() for x in found]

    values = [random(*shape, dtype=dtype) for shape in shapes]
    grad = random(*function(*values).shape, dtype=dtype)
    sides = results("npu", dtype), results("cpu", dtype), results("cpu", torch.float64)
    for ours, cpu, exact in zip(*sides, strict=True):
        assert (ours - exact).norm() <= 2 * (cpu - exact).norm()
