"""What the table cannot say about the norms and the gated activations."""

import pytest
import torch

import torch_npu
from tests.ops.npu.gated_cases import geglu, swiglu
from tests.ops.npu.norm_cases import add_layer_norm, rms_norm
from tests.support import FLOATS, assert_rounded_once, run_python


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    out = out[0] if isinstance(out, tuple) else out
    return out, *torch.autograd.grad(out.sum(), inputs)


def test_cpu_tensors_do_not_start_the_device():
    run_python("""
import torch, torch_npu
x = torch.randn(40, 64, dtype=torch.bfloat16, requires_grad=True)
gamma = torch.randn(64, dtype=torch.bfloat16, requires_grad=True)
torch_npu.npu_geglu(torch_npu.npu_rms_norm(x, gamma)[0])[0].sum().backward()
assert x.grad.is_cpu and gamma.grad.is_cpu
assert not torch.npu.is_initialized()
""")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("function", "formula", "shapes"),
    [(torch_npu.npu_rms_norm, rms_norm, [(5, 38), (38,)]), (torch_npu.npu_geglu, geglu, [(5, 38)])],
    ids=["rms_norm", "geglu"],
)
def test_cpu_tensors_match_the_formula(function, formula, shapes, dtype):
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    expected = with_gradients(formula, *(x.double() for x in inputs))
    for result, exact in zip(with_gradients(function, *inputs), expected, strict=True):
        assert result.is_cpu
        assert_rounded_once(result.npu(), exact, dtype)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOATS)
def test_add_rms_norm_equals_its_two_steps(dtype):
    x1, x2 = torch.randn(2, 301, 173, device="npu").to(dtype)
    gamma = torch.randn(173, device="npu")
    expected = (*torch_npu.npu_rms_norm(x1 + x2, gamma), x1 + x2)
    torch.testing.assert_close(torch_npu.npu_add_rms_norm(x1, x2, gamma), expected, rtol=0, atol=0)
    fused = with_gradients(torch_npu.npu_add_rms_norm, x1, x2, gamma)
    y, dx, dgamma = with_gradients(torch_npu.npu_rms_norm, x1 + x2, gamma)
    torch.testing.assert_close(fused, (y, dx, dx, dgamma), rtol=0, atol=0)


def test_add_rms_norm_in_place_refuses_shared_operands():
    x = torch.ones(3, 8, device="npu")
    with pytest.raises(RuntimeError, match="must not share memory"):
        torch_npu.npu_add_rms_norm_v2(x, x, torch.ones(8, device="npu"))
    assert x.eq(1).all()


def test_add_rms_norm_in_place_reads_gamma_before_overwriting_it():
    x1, x2 = (torch.randn(3, 8, device="npu") for _ in range(2))
    y, rstd, total = torch_npu.npu_add_rms_norm(x1, x2, x1[0])
    result = torch_npu.npu_add_rms_norm_v2(x1, x2, x1[0])
    torch.testing.assert_close((x1, result, x2), (y, rstd, total), rtol=0, atol=0)


def test_add_layer_norm_of_two_dtypes_is_fp32():
    inputs = [torch.randn(3, 9).half(), torch.randn(3, 9), torch.randn(9), torch.randn(9)]
    results = with_gradients(torch_npu.npu_add_layer_norm, *(x.npu() for x in inputs))
    expected = with_gradients(add_layer_norm, *(x.double() for x in inputs))
    dtypes = [torch.float32, *(x.dtype for x in inputs)]
    for triple in zip(results, expected, dtypes, strict=True):
        assert_rounded_once(*triple)


def test_rows_of_no_elements_have_no_statistic():
    y, rstd = torch_npu.npu_rms_norm(torch.ones(3, 0, device="npu"), torch.ones(0, device="npu"))
    assert y.shape == (3, 0)
    assert rstd.shape == (3, 1)
    assert rstd.isnan().all()


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_swiglu_results_that_bypass_the_cache(dtype):
    rows = torch.randn(3, 2 * 1031).to(dtype)
    copies = 2000 // dtype.itemsize
    expected = with_gradients(swiglu, rows.double())
    results = with_gradients(torch_npu.npu_swiglu, rows.npu().repeat(copies, 1, 1))
    for result, exact in zip(results, expected, strict=True):
        assert torch.equal(result, result[0].expand_as(result))
        assert_rounded_once(result[0], exact, dtype)


@pytest.mark.kernels
@pytest.mark.parametrize("function", [torch_npu.npu_swiglu, torch_npu.npu_gelu_mul])
def test_every_bfloat16_gate_is_rounded_like_its_fp32_result(function):
    gates = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    x = torch.cat([gates, torch.randn_like(gates)]).npu()
    expected = [result.bfloat16() for result in with_gradients(function, x.float())]
    results = list(with_gradients(function, x))
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.kernels
def test_swiglu_saturates():
    gates = torch.tensor([-1e30, -200, -88.5, -20, 0, 20, 200, 1e30, torch.inf, torch.nan])
    x = torch.cat([gates, torch.ones_like(gates)])
    result = torch_npu.npu_swiglu(x.npu()).cpu().double()
    torch.testing.assert_close(result, swiglu(x.double()), rtol=1e-5, atol=1e-30, equal_nan=True)
