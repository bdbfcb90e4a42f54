import functools

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_rounded_once, each_float, random

pytestmark = pytest.mark.kernels

ACTIVATIONS = {
    "hardsigmoid": F.hardsigmoid,
    "leaky_relu": functools.partial(F.leaky_relu, negative_slope=0.2),
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "tanh_gelu": functools.partial(F.gelu, approximate="tanh"),
}
LAYOUTS = {
    "one": lambda x: x[0, 0, 0],
    "67": lambda x: x[0, 0],
    "whole": lambda x: x,
    "offset": lambda x: x[1:],
    "permuted": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[:, 1:, 3:60],
    "stepped": lambda x: x[::2, :, ::3],
    "broadcast": lambda x: x[:, :1].expand(-1, 5, -1),
    "channels_last": lambda x: x[None].contiguous(memory_format=torch.channels_last),
    "empty": lambda x: x[:0],
}
each_piecewise_linear = pytest.mark.parametrize("function", list(ACTIVATIONS.values())[:3])
each_activation = pytest.mark.parametrize("function", ACTIVATIONS.values(), ids=ACTIVATIONS)


def forward_and_backward(function, x, grad):
    x = x.detach().requires_grad_()
    y = function(x)
    return y, torch.autograd.grad(y, x, grad)[0]


@each_activation
@each_float
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("expanded_grad", [False, True])
def test_values_gradients_and_strides(function, dtype, layout, expanded_grad):
    x = random(23, 31, 67, dtype=dtype) * 2
    shape = layout(x).shape
    grad = random(*(() if expanded_grad else shape), dtype=dtype)
    exact = forward_and_backward(function, layout(x), grad.expand(shape))
    actual = forward_and_backward(
        function, layout(x.to("npu", dtype)), grad.to("npu", dtype).expand(shape)
    )
    for result, reference in zip(actual, exact, strict=True):
        assert_rounded_once(result, reference, dtype, fp32_error=5e-7, terms=[layout(x), grad])
        assert result.stride() == reference.stride()


@each_piecewise_linear
@each_float
@pytest.mark.parametrize("grad", [1.0, torch.inf, torch.nan])
def test_boundaries_and_non_finite_values_follow_the_cpu(function, dtype, grad):
    x = torch.tensor([-3, 0, -0.0, 3, torch.nan, torch.inf, -torch.inf, 1] * 16, dtype=dtype)
    expected = forward_and_backward(function, x, torch.full_like(x, grad))
    actual = forward_and_backward(function, x.npu(), torch.full_like(x, grad).npu())
    torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False)


@each_piecewise_linear
@each_float
def test_result_too_large_for_the_cache(function, dtype):
    x = random(2**23 + 5, dtype=dtype)
    assert_rounded_once(function(x.to("npu", dtype)), function(x), dtype, fp32_error=2e-7)


@each_piecewise_linear
def test_in_place_leaves_other_elements(function):
    x = random(9, 40)
    on_npu = x.float().npu()
    for tensor in (x, on_npu):
        function(tensor[1:, ::2], inplace=True)
    assert_rounded_once(on_npu, x, torch.float32)
    with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
        function(on_npu[:1].expand(2, -1), inplace=True)


@each_activation
def test_float64_goes_to_the_cpu_kernel(function):
    x = random(7)
    assert torch.equal(function(x.npu()).cpu(), function(x))


def test_bad_arguments():
    x = torch.randn(3, device="npu", requires_grad=True)
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        F.hardsigmoid(x.long())
    with pytest.raises(RuntimeError, match="approximate"):
        F.gelu(x, approximate="cubic")
    with pytest.raises(RuntimeError, match="negative slope"):
        F.leaky_relu_(x.clone(), -1.0).sum().backward()
    with pytest.raises(RuntimeError, match=r"size of tensor a \(4\) must match"):
        torch.ops.aten.hardsigmoid_backward(x.new_ones(4), x)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ops.aten.hardsigmoid_backward(torch.ones(3), x)
