"""torch.compile's default backend, in few compilations. tests/clients/ has the rest."""

import copy
import gc
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from tests.support import run_python


def test_training_with_dynamic_shapes_on_the_second_device():
    reference = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh())
    model = copy.deepcopy(reference).to("npu:1")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, mode="reduce-overhead")
    for rows, stance in [(5, "default"), (37, "fail_on_recompile")]:
        x, grad = torch.randn(rows, 8), torch.randn(rows, 16)
        on_device = x.to("npu:1")
        gc.collect()  # or compiling may, and free what other tests left on these devices
        before = [torch.npu.memory_allocated(index) for index in (0, 1)]
        with torch.compiler.set_stance(stance):
            output = compiled(on_device)
        assert output.device == on_device.device
        assert torch.npu.memory_allocated(0) <= before[0]
        assert torch.npu.memory_allocated(1) >= before[1] + output.nbytes
        expected = reference(x)
        assert_close(output.cpu(), expected)
        grads = torch.autograd.grad(output, model.parameters(), grad.to(output))
        expected_grads = torch.autograd.grad(expected, reference.parameters(), grad)
        assert_close(grads, expected_grads, check_device=False)
        del output, grads


@pytest.mark.parametrize("autoload", ["1", "0"], ids=["torch_npu first", "Dynamo first"])
def test_dynamo_knows_the_device(autoload):
    run_python(
        """
        import torch._dynamo.device_interface as interfaces
        import torch_npu

        assert interfaces.get_interface_for_device("npu").Stream is torch_npu.npu.Stream
        """,
        TORCH_DEVICE_BACKEND_AUTOLOAD=autoload,
    )


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_a_convolutional_network_in_inference(dims):
    conv, norm = (getattr(nn, f"{name}{dims}d") for name in ("Conv", "BatchNorm"))
    reference = nn.Sequential(conv(3, 16, 3), norm(16), nn.ReLU(), conv(16, 16, 3)).eval()
    x = torch.randn(2, *[8] * dims, 3).movedim(-1, 1)
    torch.compiler.reset()
    with torch.no_grad():
        assert_close(torch.compile(copy.deepcopy(reference).npu())(x.npu()).cpu(), reference(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_strides_of_what_stays_whole_are_inferred_for_any_order_of_memory(dtype):
    def run(x, weight, grad):
        results = []
        for function in [
            lambda x: F.layer_norm(x, [5], weight.float(), weight.float()),
            lambda x: x.softmax(-1),
            lambda x: x.log_softmax(-1),
            lambda x: x.log_softmax(1),
            F.gelu,
        ]:
            results.append(function(x.requires_grad_()))
            results += torch.autograd.grad(results[-1], x, grad)
        return [(result.stride(), result.dtype) for result in results]

    def in_order(order):
        sizes = [(3, 4, 5)[dim] for dim in order]
        return torch.ones(sizes, dtype=dtype).npu().permute([order.index(dim) for dim in range(3)])

    for orders in itertools.product([(0, 1, 2), (2, 0, 1), (1, 0, 2)], repeat=2):
        operands = in_order(orders[0]), torch.ones(5).npu(), in_order(orders[1])
        with FakeTensorMode() as mode:
            inferred = run(*map(mode.from_tensor, operands))
        assert inferred == run(*operands), orders


@pytest.mark.parametrize("value_width", [8, 12])
def test_fake_attention_has_the_kernel_s_strides(value_width):
    def strides():
        operands = [
            torch.zeros(2, 5, 3, width, device="npu").transpose(1, 2).requires_grad_()
            for width in (8, 8, value_width)
        ]
        result = torch.ops.aten._scaled_dot_product_fused_attention_overrideable(*operands)[0]
        grads = torch.autograd.grad(result, operands, torch.ones_like(result))
        return [x.stride() for x in (result, *grads)]

    with FakeTensorMode(allow_fallback_kernels=False):
        inferred = strides()
    assert inferred == strides()


def test_fake_tensors_have_gradients_before_the_device_is_initialized():
    run_python(
        """
        import torch
        with torch._subclasses.FakeTensorMode():
            x = torch.ones(3, device="npu", requires_grad=True)
            x.square().sum().cpu().backward()
        assert x.grad.shape == (3,) and x.grad.is_npu
        """
    )


def test_a_scattered_sum_with_transposed_indices(threads):
    """Max pooling's gradient becomes this in a convolutional network."""

    def scatter(indices, values):
        return values.new_zeros(512, 300).scatter_add(1, indices, values)[:256]

    threads(2)
    indices, values = torch.randint(300, (256, 256)).t(), torch.randn(256, 256)
    actual = torch.compile(scatter)(indices.npu(), values.npu())
    assert_close(actual.cpu(), scatter(indices, values.double()).float())
