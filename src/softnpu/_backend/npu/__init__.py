"""The device module, `torch.npu`.

It calls what lies under `torch.accelerator`, since clients point those functions at ours.
"""

from softnpu import _C
from torch_npu.npu import (
    _autocast,
    _device,
    _hardware,
    _legacy_types,
    _no_effect,
    amp,
    graphs,
    memory,
    random,
    streams,
    utils,
)
from torch_npu.npu._autocast import *
from torch_npu.npu._device import *
from torch_npu.npu._device import _get_device_index, _is_in_bad_fork, _lazy_call, _lazy_init
from torch_npu.npu._graphed_callables import make_graphed_callables
from torch_npu.npu._hardware import *
from torch_npu.npu._mstx import mstx
from torch_npu.npu._no_effect import *
from torch_npu.npu._options import config, set_option
from torch_npu.npu.graphs import *
from torch_npu.npu.memory import *
from torch_npu.npu.random import *
from torch_npu.npu.streams import *

globals().update(_legacy_types.TYPES)

__all__ = ["config", "make_graphed_callables", "mstx", "set_option", *_legacy_types.TYPES]
for _part in (_autocast, _device, _hardware, _no_effect, graphs, memory, random, streams):
    __all__.extend(name for name in _part.__all__ if name[0] != "_" and name not in __all__)


def __getattr__(name: str) -> object:
    # Activation checkpointing reads this before it saves the generators' states.
    if name == "_initialized":
        return _C.is_initialized()
    if name == "default_generators":
        return tuple(map(_C.default_generator, range(_C.device_count())))
    # Inductor asks for these when it first compiles.
    if name in ("Scheduling", "PythonWrapperCodegen", "CppWrapperCodegen", "WrapperFxCodegen"):
        from torch_npu._inductor import codegen

        return getattr(codegen, name)
    raise AttributeError(f"module 'torch.npu' has no attribute '{name}'")
