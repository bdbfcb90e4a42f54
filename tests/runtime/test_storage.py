import copy
import io
import pickle

import pytest
import torch
import torch.multiprocessing
from torch import nn

import torch_npu


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def test_checkpoint_metadata_is_upstream_s(internal_formats):
    x = torch_npu.npu_format_cast(torch.ones(2, 3, 4, 5).npu(), 3)
    assert set(torch._utils.get_tensor_metadata(x)) == {
        "base_sizes_/2/3/4/5/",
        "base_strides_/60/20/5/1/",
        "storage_sizes_/2/3/4/5/",
        "origin_format_/NCHW",
        "npu_format_/NC1HWC0",
    }
    assert torch_npu.get_npu_format(reloaded(x)) == 3


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, reloaded, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64])
def test_duplicates(duplicate, dtype):
    x = torch.arange(6.0).to("npu:1", dtype).view(2, 3).t()
    twin = duplicate(x)
    assert (twin.device, twin.stride(), twin.tolist()) == (x.device, x.stride(), x.tolist())
    assert twin.data_ptr() != x.data_ptr()


def test_moving_a_module_keeps_its_parameters():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    weight = model[1].weight = model[0].weight
    model.npu()
    assert model[0].weight is model[1].weight is weight
    assert weight.is_npu
    assert model.cpu()[0].weight is weight


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_legacy_types():
    x = torch.npu.FloatTensor([1, 2])
    assert (x.is_npu, x.tolist(), x.type()) == (True, [1, 2], "torch.npu.FloatTensor")
    assert isinstance(x, torch.npu.FloatTensor)
    assert not isinstance(x.cpu(), torch.npu.FloatTensor)
    assert torch.npu.HalfTensor(2, 3, device=1).shape == (2, 3)
    assert isinstance(x.cpu().type(torch.npu.LongTensor), torch.npu.LongTensor)
    storage = torch.npu.IntStorage([1, 2])
    assert (storage.device.type, storage.tolist()) == ("npu", [1, 2])
    assert isinstance(x.storage(), torch.npu.FloatStorage)


def test_storage_resizes():
    x = torch.arange(4.0, device="npu")
    x.untyped_storage().resize_(64)
    assert x.tolist() == [0, 1, 2, 3]
    x.untyped_storage().resize_(0)
    assert x.untyped_storage().nbytes() == 0


def test_dlpack_shares_memory():
    x = torch.zeros(2, 3, device="npu:1").t()
    for twin in (torch.from_dlpack(x), torch.from_dlpack(torch.to_dlpack(x))):
        assert twin.device == x.device
        twin.add_(1)
    assert x.sum().item() == 12


def increment(tensor):
    assert tensor.device == torch.device("npu:1")
    tensor.add_(1)


def test_a_spawned_process_shares_the_tensor():
    x = torch.zeros(4, device="npu:1")
    child = torch.multiprocessing.get_context("spawn").Process(target=increment, args=(x[2:],))
    child.start()
    child.join()
    assert (child.exitcode, x.tolist()) == (0, [0, 0, 1, 1])
