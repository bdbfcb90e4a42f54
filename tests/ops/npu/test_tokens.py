"""Rotary embeddings and expert routing, beyond what holds for every operator."""

import pytest
import torch

import torch_npu
from tests.ops.npu.rotary_cases import rotary_mul
from tests.support import FLOATS, assert_rounded_once


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_reads_heads_cut_from_a_projection(mode, dtype):
    def queries(projection):
        return projection[:, :, 1].transpose(1, 2)

    inputs = [torch.randn(shape).to(dtype) for shape in [(2, 131, 3, 5, 130), *[(131, 130)] * 2]]
    projection, cos, sin = (x.npu() for x in inputs)
    exact = rotary_mul(queries(inputs[0].double()), *inputs[1:], mode)
    assert_rounded_once(torch_npu.npu_rotary_mul(queries(projection), cos, sin, mode), exact, dtype)


def test_rotary_has_second_derivatives():
    def penalty_gradients(function, inputs):
        inputs = [x.requires_grad_() for x in inputs]
        (grad,) = torch.autograd.grad(
            function(*inputs).square().sum(), inputs[0], create_graph=True
        )
        return torch.autograd.grad(grad.square().sum(), inputs)

    inputs = [torch.randn(3, 4, 10), torch.randn(4, 10), torch.randn(4, 10)]
    actual = penalty_gradients(torch_npu.npu_rotary_mul, [x.npu() for x in inputs])
    expected = penalty_gradients(rotary_mul, [x.double() for x in inputs])
    for pair in zip(actual, expected, strict=True):
        assert_rounded_once(*pair, torch.float32)


def test_unpermute_without_probs_does_not_keep_the_rows():
    rows = torch.randn(6, 4, device="npu", requires_grad=True)
    places, saved = torch.randperm(6).npu(), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        torch_npu.npu_moe_token_unpermute(rows, places)
    assert [x.data_ptr() for x in saved] == [places.data_ptr()]


def test_gating_dispatch_and_finalize_fit_together():
    x, logits = torch.randn(9, 5).npu(), torch.randn(9, 4).npu()
    weights, experts, numbers = torch_npu.npu_moe_gating_top_k_softmax(logits, k=2)
    rows, places, owners = torch_npu.npu_moe_init_routing(x, numbers, experts, 9)
    rows = rows * owners[:, None]
    out = torch_npu.npu_moe_finalize_routing(rows, None, None, None, weights, places, None)
    torch.testing.assert_close(out, x * (weights * experts).sum(1, keepdim=True))
