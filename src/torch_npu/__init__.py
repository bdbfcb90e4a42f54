"""The public names of Huawei's torch_npu, served by softnpu. This is not Huawei's software."""

import torch

from softnpu._environment import check_environment

check_environment()

from torch_npu import _patches, npu
from torch_npu._format import (
    Format,
    empty_with_format,
    get_npu_format,
    npu_format_cast,
    npu_format_cast_,
)

__version__ = "2.13.0"
__all__ = [
    "Format",
    "empty_with_format",
    "get_npu_format",
    "npu",
    "npu_format_cast",
    "npu_format_cast_",
]

torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
_patches.apply()
