"""Switches that tune the chip and mean nothing here. Their getters return what was set."""

import contextlib
import enum
import itertools
from collections.abc import Iterator

import torch

from softnpu._backend.npu._device import Device, _get_device_index, get_device_properties
from softnpu._backend.npu._options import _is_on, _switch

__all__ = [
    "CubeMathType",
    "are_compatible_impl_enabled",
    "clear_npu_overflow_flag",
    "conv",
    "disable_deterministic_with_backward",
    "enable_deterministic_with_backward",
    "get_device_limit",
    "get_mm_bmm_format_nd",
    "get_stream_limit",
    "host_empty_cache",
    "ipc_collect",
    "is_jit_compile_false",
    "matmul",
    "reset_stream_limit",
    "set_aoe",
    "set_compile_mode",
    "set_deterministic_level",
    "set_device_limit",
    "set_mm_bmm_format_nd",
    "set_op_timeout_ms",
    "set_stream_limit",
    "use_compatible_impl",
]


def set_compile_mode(jit_compile: bool = False) -> None:
    _switch("jitCompile", jit_compile)


def is_jit_compile_false() -> bool:
    return not _is_on("jitCompile")


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    _switch("MM_BMM_ND_ENABLE", is_nd)


def get_mm_bmm_format_nd() -> bool:
    return _is_on("MM_BMM_ND_ENABLE", default=True)


def use_compatible_impl(is_enable: bool) -> None:
    _switch("COMPATIBLE_IMPL", is_enable)


def are_compatible_impl_enabled() -> bool:
    return _is_on("COMPATIBLE_IMPL")


def set_aoe(dump_path: str) -> None:
    """There is no compiler to tune."""


def set_op_timeout_ms(timeout: int) -> None:
    """Operators are not timed."""


def set_deterministic_level(level: int) -> None:
    """Results repeat at every level."""


def enable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def disable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def clear_npu_overflow_flag() -> None:
    """Overflow gives infinity here, as on A2 and A3, and sets no flag."""


def host_empty_cache() -> None:
    """Pinned memory is not cached."""


def ipc_collect() -> None:
    """Shared memory is released when its last user lets go."""


def _set_allocator_settings(settings: str) -> None:
    """Blocks are never split, so there is nothing to tune."""


class CubeMathType(enum.IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    FORCE_GRP_ACC_FOR_FP32 = 4
    USE_FP32_ADD = 4


class _Precision:
    """Products are always summed in fp32."""

    __slots__ = ("allow_hf32", "cube_math_type")

    def __init__(self, allow_hf32: bool) -> None:
        self.allow_hf32 = allow_hf32
        self.cube_math_type: CubeMathType | None = None


matmul = _Precision(allow_hf32=False)
conv = _Precision(allow_hf32=True)

# By device index or by stream.
_core_limits: dict[object, dict[str, int]] = {}


def _limit_cores(owner: object, cube_num: int, vector_num: int) -> None:
    counts = {"cube_core_num": cube_num, "vector_core_num": vector_num}
    _core_limits.setdefault(owner, {}).update({k: n for k, n in counts.items() if n != -1})


def set_device_limit(device: Device, cube_num: int = -1, vector_num: int = -1) -> None:
    _limit_cores(_get_device_index(device), cube_num, vector_num)


def get_device_limit(device: Device) -> dict[str, int]:
    chip = get_device_properties(device)
    cores = {"cube_core_num": chip.cube_core_num, "vector_core_num": chip.vector_core_num}
    return cores | _core_limits.get(_get_device_index(device), {})


def set_stream_limit(stream: torch.Stream, cube_num: int = -1, vector_num: int = -1) -> None:
    _limit_cores(stream, cube_num, vector_num)


def get_stream_limit(stream: torch.Stream) -> dict[str, int]:
    return get_device_limit(stream.device) | _core_limits.get(stream, {})


def reset_stream_limit(stream: torch.Stream) -> None:
    _core_limits.pop(stream, None)


class MemPool:
    """All memory comes from one pool."""

    _numbers = itertools.count(1)

    def __init__(
        self, allocator: object = None, use_on_oom: bool = False, no_split: bool = False
    ) -> None:
        self.allocator = allocator
        self.id = (0, next(self._numbers))


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: Device = None) -> Iterator[None]:
    _get_device_index(device)
    yield
