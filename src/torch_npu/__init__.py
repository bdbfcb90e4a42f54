"""The public names of Huawei's torch_npu, served by softnpu. This is not Huawei's software.

PYTEST_DONT_REWRITE, for the reason given in softnpu.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

import torch

from softnpu._check_notice import VARIABLE as _CHECK
from softnpu._check_notice import posted_by_an_ancestor
from softnpu._environment import check_environment

check_environment()

from torch_npu import _C as _C
from torch_npu import _fake_tensors, _patches, _sharing, distributed, npu, optim, profiler, utils
from torch_npu._dtypes import DTYPE_NUMBERS
from torch_npu._format import Format, get_npu_format
from torch_npu._import_hook import import_after
from torch_npu._operators import find_operators
from torch_npu.distributed import _backend

__version__ = "2.13.0"
__all__ = [
    "Format",
    "distributed",
    "get_npu_format",
    "npu",
    "optim",
    "profiler",
    "utils",
]
# Not in __all__, where `bool` would hide the built-in.
globals().update(DTYPE_NUMBERS)
for _name, _operator in find_operators().items():
    if globals().setdefault(_name, _operator) is _operator and not _name.startswith("_"):
        __all__.append(_name)

if TYPE_CHECKING:
    # The operators and dtype names are found at run time.
    def __getattr__(name: str) -> Any: ...


torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
# So that `import torch.npu.amp` finds the same modules.
sys.modules.update(
    {
        f"torch.npu.{name}": getattr(npu, name)
        for name in ("amp", "graphs", "memory", "random", "streams", "utils")
    }
)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
_fake_tensors.register()
_sharing.register()
_backend.register()
_patches.apply()
import_after("torch._dynamo", "torch_npu._dynamo")

_posted = None if _CHECK in os.environ else posted_by_an_ancestor()
if _posted or any(
    map(os.environ.get, (_CHECK, "TORCH_NPU_SANITIZER", "TORCH_NPU_FALLBACK_CPU_DISABLE"))
):
    importlib.import_module("softnpu.checker.session").start_from_environment(_posted)

_transfer = os.environ.get("TORCH_TRANSFER_TO_NPU", "0")
if _transfer not in ("0", "1"):
    raise ValueError(f"TORCH_TRANSFER_TO_NPU must be 0 or 1, but is {_transfer!r}")
if _transfer == "1":
    importlib.import_module("torch_npu.contrib.transfer_to_npu")
