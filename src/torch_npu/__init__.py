"""The public names of Huawei's torch_npu, served by softnpu. This is not Huawei's software."""

import sys

import torch

from softnpu._environment import check_environment

check_environment()

from torch_npu import _patches, _sharing, npu, utils
from torch_npu._dtypes import (
    float4_e1m2fn_x2,
    float4_e2m1fn_x2,
    float8_e4m3fn,
    float8_e5m2,
    float8_e8m0fnu,
    hifloat8,
    int4,
)
from torch_npu._format import Format, get_npu_format
from torch_npu._operators import find_operators

__version__ = "2.13.0"
__all__ = [
    "Format",
    "float4_e1m2fn_x2",
    "float4_e2m1fn_x2",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e8m0fnu",
    "get_npu_format",
    "hifloat8",
    "int4",
    "npu",
    "utils",
]
for _name, _operator in find_operators().items():
    if globals().setdefault(_name, _operator) is _operator and not _name.startswith("_"):
        __all__.append(_name)

torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
# So that `import torch.npu.amp` finds the same modules.
sys.modules.update(
    {
        f"torch.npu.{name}": getattr(npu, name)
        for name in ("amp", "memory", "random", "streams", "utils")
    }
)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
_sharing.register()
_patches.apply()
