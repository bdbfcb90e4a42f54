"""The exchange of device tensors through DLPack."""

import enum
import functools

import torch
from torch import Tensor


def name_the_device_for_dlpack() -> None:
    """The original looks for the device under the name that it had before it was renamed."""
    original = Tensor.__dlpack_device__

    @functools.wraps(original)
    def dlpack_device(self: Tensor) -> tuple[enum.IntEnum, int]:
        if self.device.type == "npu":
            return torch.utils.dlpack.DLDeviceType.kDLExtDev, self.device.index
        return original(self)

    Tensor.__dlpack_device__ = dlpack_device  # type: ignore[method-assign]
