"""Layer norm, RMS norm and softmax."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_matches_float64, assert_rounded_once, each_float, random

pytestmark = pytest.mark.kernels
each_shape = pytest.mark.parametrize(
    ("rows", "width"), [((), (5,)), ((700, 2), (67,)), ((9,), (3, 1000))]
)


@each_float
@each_shape
@pytest.mark.parametrize("parameters", [0, 1, 2])
def test_layer_norm(dtype, rows, width, parameters):
    # As on the CPU, the saved scale is rounded to the parameters' dtype.
    assert_matches_float64(
        lambda x, *p: F.layer_norm(x, width, *p),
        [rows + width, *[width] * parameters],
        dtype,
        saves_rounded=True,
    )


@each_float
@each_shape
@pytest.mark.parametrize("parameters", [0, 1])
def test_rms_norm(dtype, rows, width, parameters):
    assert_matches_float64(
        lambda x, *p: F.rms_norm(x, width, *p, eps=1e-3),
        [rows + width, *[width] * parameters],
        dtype,
    )


@each_float
@each_shape
@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax(dtype, rows, width, function):
    assert_matches_float64(lambda x: function(x, -1), [rows + width], dtype, saves_rounded=True)


def test_layer_norm_with_a_large_mean_and_fp32_parameters():
    x, weight = (random(4, 300) + 100).half().double(), random(300)
    actual = F.layer_norm(x.half().npu(), [300], weight.float().npu())
    assert_rounded_once(actual, F.layer_norm(x, [300], weight), torch.half)


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax_of_non_finite_values_follows_the_cpu(function):
    x = torch.randn(5, 70)
    x[0, 3], x[1, 69], x[2, :50], x[3], x[4, 5] = torch.nan, torch.inf, -torch.inf, -torch.inf, 1e30
    torch.testing.assert_close(function(x.npu(), 1).cpu(), function(x, 1), equal_nan=True)


def test_rms_norm_in_float64_has_two_derivatives():
    operands = [random(*shape).npu().requires_grad_() for shape in [(2, 3, 4), (3, 4)]]
    assert torch.autograd.gradcheck(lambda x, w: F.rms_norm(x, (3, 4), w), operands)
    assert torch.autograd.gradgradcheck(lambda x, w: F.rms_norm(x, (3, 4), w), operands)


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
def test_wrong_shape_is_named(norm):
    with pytest.raises(RuntimeError, match=r"normalized_shape.*\[4\]"):
        norm(torch.ones(2, 3, device="npu"), [4])
