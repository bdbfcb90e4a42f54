"""Devices, contexts and copies between addresses.

On the chip a function returns an error's number. Here it returns 0, or raises with the cause.
"""

import ctypes
from typing import Any

import torch

import torch_npu  # noqa: F401
from softnpu import _C
from softnpu._backend import npu

_SUCCESS = 0
# Whether the source and the target are on a device, for each kind of copy.
_KINDS = {0: (False, False), 1: (False, True), 2: (True, False), 3: (True, True)}
_allocations: dict[int, torch.Tensor] = {}  # by address


def _bytes_at(name: str, address: int, count: int, on_device: bool) -> torch.Tensor:
    found = _C.bytes_at(address, count) if address > 0 else None
    if found is not None and found.is_cpu != on_device:
        return found
    if on_device or address <= 0 or _C.bytes_at(address, 1) is not None:
        place = "a device's memory" if on_device else "the host's memory"
        raise ValueError(
            f"{name}: the {count} bytes at {address:#x} are not one allocation in {place}"
        )
    # Nothing here knows the extent of ordinary host memory.
    return torch.frombuffer((ctypes.c_char * count).from_address(address), dtype=torch.uint8)


def _check_count(count: int, room: int) -> None:
    if not 0 <= count <= room:
        raise ValueError(f"count must be between 0 and the target's size, {room}, but is {count}")


def _copy(dst: int, dest_max: int, src: int, count: int, kind: int, non_blocking: bool) -> int:
    _check_count(count, dest_max)
    if kind not in _KINDS:
        raise ValueError(f"kind must be 0 to 3, but is {kind}")
    if count:
        source = _bytes_at("src", src, count, _KINDS[kind][0])
        _bytes_at("dst", dst, count, _KINDS[kind][1]).copy_(source, non_blocking)
    return _SUCCESS


def _allocate(size: int, **place: Any) -> tuple[int, int]:
    if size <= 0:
        raise ValueError(f"size must be positive, but is {size}")
    memory = torch.empty(size, dtype=torch.uint8, **place)
    _allocations[memory.data_ptr()] = memory
    return memory.data_ptr(), _SUCCESS


def malloc(size: int, policy: int) -> tuple[int, int]:
    """The address of new memory on the current device, and the status. `policy` has no effect."""
    return _allocate(size, device="npu")


def malloc_host(size: int) -> tuple[int, int]:
    """The address of new pinned memory, and the status."""
    return _allocate(size, device="cpu", pin_memory=True)


def free(ptr: int) -> int:
    """Give back memory from `malloc` or `malloc_host`."""
    if _allocations.pop(ptr, None) is None:
        raise ValueError(f"{ptr:#x} was not allocated by acl.rt, or is freed already")
    return _SUCCESS


free_host = free


def memcpy(dst: int, dest_max: int, src: int, count: int, kind: int) -> int:
    """Copy bytes, and wait. `kind` 0 to 3 is host to host, upload, download, device to device."""
    return _copy(dst, dest_max, src, count, kind, non_blocking=False)


def memcpy_async(dst: int, dest_max: int, src: int, count: int, kind: int, stream: int) -> int:
    """The same on the stream whose `npu_stream` is given, without waiting."""
    with npu.stream(npu.ExternalStream(stream)):
        return _copy(dst, dest_max, src, count, kind, non_blocking=True)


def memset(dev_ptr: int, max_count: int, value: int, count: int) -> int:
    """Set bytes of a device's memory to `value`."""
    _check_count(count, max_count)
    if count:
        _bytes_at("dev_ptr", dev_ptr, count, on_device=True).fill_(value & 0xFF)
    return _SUCCESS


def memset_async(dev_ptr: int, max_count: int, value: int, count: int, stream: int) -> int:
    """The same on the stream whose `npu_stream` is given."""
    with npu.stream(npu.ExternalStream(stream)):
        return memset(dev_ptr, max_count, value, count)


def create_stream() -> tuple[int, int]:
    """The handle of a new stream of the current device, and the status."""
    return npu.Stream().npu_stream, _SUCCESS


def destroy_stream(stream: int) -> int:
    """Wait for the stream's work. It holds nothing else."""
    return synchronize_stream(stream)


def synchronize_stream(stream: int) -> int:
    """Wait for the stream whose `npu_stream` is given."""
    npu.ExternalStream(stream).synchronize()
    return _SUCCESS


def set_device(device_id: int) -> int:
    """Make a device current on this thread."""
    npu.set_device(device_id)
    return _SUCCESS


def get_device() -> tuple[int, int]:
    """The current device, and the status."""
    return npu.current_device(), _SUCCESS


def get_context() -> tuple[int, int]:
    """A handle with which another thread selects the current device, and the status."""
    return npu.current_device() + 1, _SUCCESS  # 0 would be the null handle


def set_context(context: int) -> int:
    """Select the device of a handle from `get_context`."""
    if not 0 < context <= npu.device_count():
        raise ValueError(f"{context} is not a handle from get_context()")
    return set_device(context - 1)


def get_mem_info(attr: int) -> tuple[int, int, int]:
    """The free and total bytes of the device's one kind of memory, and the status."""
    return *npu.mem_get_info(), _SUCCESS
