"""acl.rt, which reaches memory by its address."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import softnpu
from acl import rt

UPLOAD, DOWNLOAD, ON_DEVICE = 1, 2, 3


@pytest.mark.parametrize("pinned", [False, True])
def test_bytes_go_up_across_and_down(pinned):
    source, target = torch.arange(4.0), torch.zeros(4, pin_memory=pinned)
    first, second = torch.zeros(4, device="npu"), torch.zeros(4, device="npu:1")
    assert rt.memcpy(first.data_ptr(), 16, source.data_ptr(), 16, UPLOAD) == 0
    assert rt.memcpy(second[1:].data_ptr(), 12, first[2:].data_ptr(), 8, ON_DEVICE) == 0
    assert rt.memcpy(target.data_ptr(), 16, second.data_ptr(), 16, DOWNLOAD) == 0
    assert target.tolist() == [0, 2, 3, 0]


def test_memory_of_its_own_lasts_until_it_is_freed():
    (host, _), (device, _), (stream, _) = rt.malloc_host(3), rt.malloc(3, 0), rt.create_stream()
    rt.memset_async(device, 3, 7, 3, stream)
    rt.memcpy_async(host, 3, device, 3, DOWNLOAD, stream)
    assert rt.destroy_stream(stream) == 0
    assert ctypes.string_at(host, 3) == bytes([7] * 3)
    assert (rt.free_host(host), rt.free(device)) == (0, 0)
    with pytest.raises(ValueError, match="not one allocation"):
        rt.memset(device, 3, 0, 3)
    # Asking about freed memory must not free it again.
    later = [torch.empty(3, dtype=torch.uint8, device="npu") for _ in range(4)]
    assert len({tensor.data_ptr() for tensor in later}) == 4


def test_wrong_copies_raise_and_write_nothing():
    host, device = torch.ones(1024), torch.zeros(4, device="npu")
    for arguments, message in [
        ((4096, host.data_ptr(), 4096, UPLOAD), "not one allocation in a device's memory"),
        ((8, host.data_ptr(), 16, UPLOAD), "count must be between 0 and"),
        ((16, host.data_ptr(), 16, DOWNLOAD), "src"),
        ((16, 0, 16, UPLOAD), "src"),
        ((16, host.data_ptr(), 16, 9), "kind must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            rt.memcpy(device.data_ptr(), *arguments)
    assert device.tolist() == [0] * 4


def test_the_checker_sees_work_on_its_stream():
    side = torch.npu.Stream()
    with softnpu.check(raises=False) as report:
        x = torch.ones(4, device="npu")
        assert rt.memset_async(x.data_ptr(), 16, 0, 8, side.npu_stream) == 0
    assert x.tolist() == [0, 0, 1, 1]
    assert [finding.rule for finding in report.findings] == ["stream-race"]


def test_a_context_carries_the_device_to_another_thread():
    with torch.npu.device(1):
        context, _ = rt.get_context()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: (rt.set_context(context), rt.get_device())).result() == (
            0,
            (1, 0),
        )
