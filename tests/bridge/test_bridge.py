"""ATen's CPU kernels on device tensors."""

import pytest
import torch


def test_copies_between_devices_and_dtypes():
    x = torch.arange(24.0).view(2, 3, 4)
    moved = x.permute(2, 0, 1).to("npu:1", torch.half).to("npu:0")
    assert moved.device == torch.device("npu", 0)
    assert moved.stride() == (1, 12, 4)
    assert torch.equal(moved.cpu().float(), x.permute(2, 0, 1))
    assert x.npu().data_ptr() != x.data_ptr()


def test_copy_of_a_tensor_without_memory():
    zeros = torch._efficientzerotensor(3, device="npu")
    assert torch.ones(3, device="npu").copy_(zeros).tolist() == [0, 0, 0]


def test_views_share_memory():
    x = torch.zeros(4, 6, device="npu")
    x[1:3, ::2].t().add_(1)
    x.view(-1).unfold(0, 2, 12).fill_(5)
    assert x.sum().item() == 6 - 1 + 20


def test_results_stay_on_their_device():
    x = torch.ones(3, device="npu:1")
    values, indices = (x + x).sort()
    assert {values.device, indices.device, values.untyped_storage().device} == {x.device}
    assert torch.npu.current_device() == 0
    assert values.resize_(1000).device == x.device


def test_resized_out_keeps_its_aliases():
    out = torch.empty(0, device="npu")
    storage = out.untyped_storage()
    assert torch.add(torch.ones(500).npu(), 1, out=out) is out
    assert out.shape == (500,)
    assert (storage.data_ptr(), storage.nbytes()) == (out.data_ptr(), 2000)
    assert out.sum().item() == 1000


def test_overlap_is_refused_as_on_the_cpu():
    x = torch.ones(8, device="npu")
    for write in (torch.Tensor.add_, torch.Tensor.copy_):
        with pytest.raises(RuntimeError, match="refer to a single memory location"):
            write(x[1:], x[:-1])
    assert x.add_(x).tolist() == [2] * 8


def test_lazy_conjugation_and_negation():
    z = torch.randn(3, 3, dtype=torch.complex64)
    for function in (lambda x: x.mH @ x, lambda x: x.conj().imag + 1, lambda x: x.conj().clone()):
        torch.testing.assert_close(function(z.npu()).cpu(), function(z))


def test_python_scalars_do_not_promote():
    assert (torch.ones(2, dtype=torch.half, device="npu") * 2.5).dtype == torch.half
    assert (torch.tensor(1, dtype=torch.int8, device="npu") + 2).dtype == torch.int8


def test_cpu_scalars_and_indices_are_welcome():
    x = torch.arange(4.0).npu()
    assert (x * torch.tensor(2)).tolist() == [0, 2, 4, 6]
    assert x[torch.tensor([3, 1])].tolist() == [3, 1]


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + x.cpu(),
        lambda x: x + x.to("npu:1"),
        lambda x: x @ x.cpu(),
        lambda x: torch.cat([x.cpu(), x]),
        lambda x: torch.neg(x, out=x.cpu()),
        lambda x: torch.tensor(0.0).add_(x.sum()),
    ],
)
def test_mixing_devices_is_refused(mix):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        mix(torch.ones(2, 2, device="npu"))


def test_copy_on_write():
    x = torch.ones(4, device="npu")
    lazy = x._lazy_clone()
    assert (lazy + 1).sum().item() == 8
    assert torch._C._is_cow_tensor(lazy)
    lazy.add_(lazy)
    assert (x.tolist(), lazy.tolist()) == ([1] * 4, [2] * 4)


def test_another_library_s_cpu_operator_is_bridged():
    with torch.library._scoped_library("bridge_test", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.define("nowhere(Tensor x) -> Tensor")
        library.impl("twice", lambda x: torch.from_numpy(x.numpy() * 2), "CPU")
        result = torch.ops.bridge_test.twice(torch.ones(2, device="npu:1"))
        assert (result.device, result.tolist()) == (torch.device("npu:1"), [2, 2])
        with pytest.raises(NotImplementedError, match="bridge_test::nowhere cannot run on npu"):
            torch.ops.bridge_test.nowhere(result)


def test_inference_mode():
    x = torch.ones(2, device="npu")
    with torch.inference_mode():
        y = x.cumsum(0).mul_(2)
    assert y.is_inference()
    assert not y.cumsum(0).is_inference()
    assert y.tolist() == [2, 4]
