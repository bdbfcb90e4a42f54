import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_rounded_once, each_float, random

pytestmark = pytest.mark.kernels
each_alignment = pytest.mark.parametrize("align_corners", [False, True])


def resample(x, align_corners=False, **size):
    return F.interpolate(x, mode="linear", align_corners=align_corners, **size)


def forward_and_backward(x, grad, **options):
    y = resample(x.requires_grad_(), **options)
    return y, torch.autograd.grad(y, x, grad.to(y))[0]


@each_float
@each_alignment
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((61, 41, 1), {"size": 17}),
        ((627, 2, 3), {"size": 32}),
        ((3, 7, 15), {"size": 1}),
        ((3, 6, 15), {"size": 15}),
        ((5, 4, 33), {"scale_factor": 1.02}),
        ((2, 9, 301), {"scale_factor": 1.25}),
        ((2, 9, 1500), {"scale_factor": 0.25}),
        ((1, 3, 5), {"size": 3001}),
        ((1, 2, 9001), {"size": 7}),
        ((1, 19, 9001), {"scale_factor": 2.5}),
        ((0, 3, 5), {"size": 7}),
    ],
)
def test_against_the_cpu(dtype, align_corners, shape, size):
    # The reference is float32, because that precision of the positions is part of the operator.
    x = random(*shape, dtype=dtype)
    grad = random(*resample(x, **size).shape, dtype=dtype)
    expected = forward_and_backward(x.float(), grad, align_corners=align_corners, **size)
    actual = forward_and_backward(x.to("npu", dtype), grad, align_corners=align_corners, **size)
    # A position is good to one part in 2^23 of the width, with or without a fused multiply-add.
    error = 1e-5 + shape[-1] * 2**-22
    for result, reference in zip(actual, expected, strict=True):
        assert_rounded_once(result, reference.double(), dtype, error)


@each_alignment
@pytest.mark.parametrize("width", [9, 60])
@pytest.mark.parametrize("scale", [1.02, 1.25, 0.25, 3])
def test_gradient_is_the_transpose_and_both_match_float64(align_corners, width, scale):
    options = {"align_corners": align_corners, "scale_factor": scale}
    matrix = resample(torch.eye(width)[None].double(), **options)[0]
    assert_rounded_once(resample(torch.eye(width)[None].npu(), **options)[0], matrix, torch.float32)
    count = matrix.shape[1]
    _, grad = forward_and_backward(
        torch.zeros(1, count, width).npu(), torch.eye(count)[None], **options
    )
    assert_rounded_once(grad[0], matrix.T, torch.float32)


def test_backward_accumulates_in_fp32():
    x = torch.zeros(1, 1, 1, dtype=torch.bfloat16, device="npu", requires_grad=True)
    resample(x, size=4096).sum().backward()
    assert x.grad.item() == 4096


@pytest.mark.parametrize(
    "view",
    [lambda x: x[1:, :, ::2], lambda x: x.permute(2, 1, 0), lambda x: x[:1].expand(3, -1, -1)],
)
def test_strided_input_and_gradient(view):
    x = random(6, 5, 20)
    grad = random(11, *reversed(view(x).shape[:2]))
    exact = forward_and_backward(view(x), grad.permute(2, 1, 0), size=11)
    actual = forward_and_backward(view(x.float().npu()), grad.permute(2, 1, 0), size=11)
    for result, reference in zip(actual, exact, strict=True):
        assert_rounded_once(result, reference, torch.float32)


@pytest.mark.parametrize("size", [5, 12, 24, 31])
def test_non_finite_values_spread_as_on_the_cpu(size):
    x, grad = torch.randn(2, 9, 12), torch.randn(2, 9, size)
    for tensor in (x, grad):
        tensor[0, 1, 3], tensor[1, 8, -1], tensor[1, 2, 0] = torch.nan, torch.inf, -torch.inf
    actual = forward_and_backward(x.npu(), grad, size=size)
    expected = forward_and_backward(x, grad, size=size)
    torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False)


def test_bad_arguments_are_named():
    x = torch.zeros(1, 2, 3, device="npu")
    with pytest.raises(RuntimeError, match=r"upsample_linear1d: .* size \[2, 3\]"):
        torch.ops.aten.upsample_linear1d(x[0], [4], False)
    with pytest.raises(RuntimeError, match=r"upsample_linear1d: .* output \(W: 0\)"):
        resample(x, size=0)
    with pytest.raises(RuntimeError, match=r"gradient of size \[1, 2, 4\], but got \[1, 2, 3\]"):
        torch.ops.aten.upsample_linear1d_backward(x, [4], [1, 2, 9], False)
    with pytest.raises(RuntimeError, match="'Long'"):
        resample(x.long(), size=4)
