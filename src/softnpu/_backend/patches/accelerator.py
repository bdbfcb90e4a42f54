"""Keeps torch.accelerator from disturbing programs that never use the device."""

from typing import Any

import torch

import softnpu._C as _C
from softnpu._backend.npu.streams import _DEVICE_TYPE


def answer_without_starting_the_device() -> None:
    """Dynamo and the optimizers ask these in any program, which could then no longer fork."""
    native: Any = torch._C
    stream, synchronize = native._accelerator_getStream, native._accelerator_synchronizeDevice

    def current_stream(index: int) -> Any:
        if _C.is_initialized():
            return stream(index)
        index = _C.checked_index(index)
        return torch.Stream(stream_id=0, device_index=index, device_type=_DEVICE_TYPE)

    def synchronize_device(index: int) -> None:
        synchronize(index) if _C.is_initialized() else _C.checked_index(index)

    native._accelerator_getDeviceIndex = _C.current_device
    native._accelerator_getStream = current_stream
    native._accelerator_synchronizeDevice = synchronize_device


def be_no_accelerator_without_devices() -> None:
    """PyTorch takes any plug-in for the accelerator, whether it has a device or not."""

    def accelerator() -> torch.device | None:
        if _C.device_count() > 0:
            return torch.device("npu")
        return torch.device("cuda") if torch.backends.cuda.is_built() else None

    def device_count() -> int:
        return _C.device_count() or torch.cuda.device_count()

    native: Any = torch._C
    native._accelerator_getAccelerator = accelerator
    native._accelerator_deviceCount = device_count  # an older torch's would fix the number
    native._get_accelerator = lambda check=False: accelerator() or torch.device("cpu")
