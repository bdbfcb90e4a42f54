"""What the table's small samples do not reach: the kernels' blocks, and modes without gradients."""

import pytest
import torch

import torch_npu
from tests.ops.npu.grouped_matmul_cases import float_samples, grouped_matmul, quantized_samples
from tests.ops.npu.product_formulas import WEIGHT_ROUNDINGS, integers, scales
from tests.ops.npu.test_fused import assert_agrees, error_of, in_float64, on_device, spread_out
from tests.support import FLOATS, assert_rounded_once


def by_columns(tensor):
    return tensor.mT.contiguous().mT


def int32_product(a, b):
    one = torch.ones(1, device="npu")
    return torch_npu.npu_quant_matmul(a.npu(), b.npu(), one, output_dtype=torch.int32).cpu()


LAYOUTS = pytest.mark.parametrize("lay", [torch.clone, by_columns], ids=["rows", "columns"])


@pytest.mark.kernels
@LAYOUTS
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 1, 1), (1, 333, 131), (4, 256, 64), (6, 71, 4500), (7, 2101, 300), (1100, 2050, 9)],
)
def test_int8_sums_are_exact(m, k, n, lay):
    a, b = integers(m, k), integers(k, n)
    assert torch.equal(int32_product(a, lay(b)).double(), a.double() @ b.double())


@pytest.mark.kernels
@LAYOUTS
@pytest.mark.parametrize("rows", [2, 20])
def test_int8_sums_of_extremes_do_not_saturate(rows, lay):
    depth = 100_000
    ends = torch.tensor([-128, 127], dtype=torch.int8)
    a, b = ends.repeat(rows // 2)[:, None].repeat(1, depth), ends.repeat(depth, 1)
    assert torch.equal(int32_product(a, lay(b)), a[:, :1].int() * b[:1].int() * depth)


@pytest.mark.kernels
@LAYOUTS
@pytest.mark.parametrize("dtype", FLOATS)
def test_groups_of_several_blocks(dtype, lay):
    sizes, k, n = [1101, 0, 3, 60], 45, 1030
    tensors = [torch.randn(shape).to(dtype) for shape in [(sum(sizes), k), (4, k, n), (4, n)]]
    tensors[1] = lay(tensors[1])
    grad = torch.randn(sum(sizes), n).to(dtype)

    def run(function, convert):
        x, weight, bias = inputs = [convert(tensor).requires_grad_() for tensor in tensors]
        groups = {"group_list": sizes, "group_list_type": 1, "split_item": 2}
        (y,) = function([x], [weight], bias=[bias], **groups)
        return y, *torch.autograd.grad(y, inputs, convert(grad))

    actual = run(torch_npu.npu_grouped_matmul, torch.Tensor.npu)
    for pair in zip(actual, run(grouped_matmul, torch.Tensor.double), strict=True):
        assert_rounded_once(*pair, dtype)
    assert actual[2].stride() == tensors[1].stride()


@pytest.mark.kernels
@pytest.mark.parametrize("place", [torch.Tensor.npu, spread_out], ids=["dense", "strided"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_quantized_grouped_matmul(dtype, place):
    for sample in quantized_samples(dtype):
        results = torch_npu.npu_grouped_matmul(**on_device(sample, place=place))
        roundings = WEIGHT_ROUNDINGS * ("antiquant_scale" in sample and dtype == torch.float16)
        assert_agrees(
            results, grouped_matmul(**in_float64(sample)), dtype, error_of(roundings, dtype)
        )


def test_quantized_grouped_matmul_on_fake_tensors():
    for sample in quantized_samples(torch.float16):
        arguments = on_device(sample)
        operands = arguments.pop("x"), arguments.pop("weight")
        overload, checks = torch_npu.npu_grouped_matmul.default, ("test_schema", "test_faketensor")
        torch.library.opcheck(overload, operands, arguments, test_utils=checks)


def test_a_tensor_of_groups_can_split_the_result():
    sample = next(float_samples(torch.float32)) | {"split_item": 0}
    results = torch_npu.npu_grouped_matmul(**on_device(sample))
    assert_agrees(results, grouped_matmul(**in_float64(sample)), torch.float32, 0)


def test_an_activation_has_no_gradient():
    sample = next(float_samples(torch.float32)) | {"act_type": 1}
    (y,) = torch_npu.npu_grouped_matmul(**on_device(sample, ["x"]))
    with pytest.raises(NotImplementedError, match="act_type"):
        y.sum().backward()


def test_a_view_of_cast_weights_holds_plain_bytes(internal_formats):
    weight = integers(2, 32, 64).npu()
    others = torch.tensor([2, 5]).npu(), scales(2, 64).npu(), scales(5, size=1e-4).npu()
    x = integers(5, 32).npu()
    viewed = torch_npu.npu_format_cast(weight, 29).view(2, 2, 2, 16, 32)
    torch.testing.assert_close(
        torch_npu.npu_grouped_matmul_swiglu_quant(x, viewed, *others),
        torch_npu.npu_grouped_matmul_swiglu_quant(x, weight, *others),
    )


def test_matmul_add_may_read_its_own_result():
    sums = torch.randn(400, 400)
    own = sums.npu()
    torch_npu._npu_matmul_add_fp32(own, own, own)
    assert_rounded_once(own, sums + sums.double().T @ sums.double(), torch.float32)
