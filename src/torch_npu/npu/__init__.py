"""The device module, `torch.npu`."""

from torch_npu.npu import random, utils
from torch_npu.npu._device import (
    _get_device_index,
    _is_in_bad_fork,
    _lazy_call,
    _lazy_init,
    current_device,
    device,
    device_count,
    device_of,
    get_device_name,
    get_soc_version,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from torch_npu.npu._options import config, is_jit_compile_false, set_compile_mode, set_option
from torch_npu.npu.random import *


def __getattr__(name: str) -> object:
    # Activation checkpointing reads this before it saves the generators' states.
    if name == "_initialized":
        return is_initialized()
    raise AttributeError(f"module 'torch.npu' has no attribute '{name}'")
