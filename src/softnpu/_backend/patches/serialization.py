"""What a checkpoint holds about a device tensor, besides its bytes."""

from typing import Any

import torch

import softnpu._C as _C


def save_the_device_s_metadata() -> None:
    """For a torch that keeps a registry of it in each library, and so looks in an empty one."""
    native: Any = torch._C
    native._get_tensor_metadata = _C.get_tensor_metadata
    native._set_tensor_metadata = _C.set_tensor_metadata
