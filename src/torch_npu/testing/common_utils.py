"""Random test data on both devices, and decorators that skip tests."""

import contextlib
import functools
import os
import unittest
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

import torch_npu
from softnpu._backend.npu.utils import _is_gte_cann_version
from torch_npu import npu

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Pair = tuple[torch.Tensor, torch.Tensor]


def get_npu_device() -> str:
    """The device that tests run on: "npu:0", unless SET_NPU_DEVICE gives another index."""
    return f"npu:{os.environ.get('SET_NPU_DEVICE', 0)}"


def set_npu_device() -> str:
    """Make the device of `get_npu_device` the current one, and return its name."""
    npu.set_device(device := get_npu_device())
    return device


@contextlib.contextmanager
def freeze_rng_state() -> Iterator[None]:
    """Context manager that restores the CPU's generator on exit, but no device's."""
    with torch.random.fork_rng(devices=[]):
        yield


def _on_both(values: NDArray[Any], npu_format: int = -1, device: str | None = None) -> _Pair:
    host = torch.from_numpy(values)
    copy = host.to(device or get_npu_device())
    if npu_format != torch_npu.Format.UNDEFINED:
        copy = torch_npu.npu_format_cast(copy, npu_format)
    return host, copy


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: str | None = None
) -> _Pair:
    """Equal CPU and npu tensors, uniform in the range. `item` is (NumPy dtype, format, shape)."""
    dtype, npu_format, shape = item[:3]
    return _on_both(np.random.uniform(minValue, maxValue, shape).astype(dtype), npu_format, device)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: str | None = None,
) -> _Pair:
    """Equal CPU and npu tensors. Any dtype but bool, float16 and float32 gives int32."""
    values: NDArray[Any]
    if dtype in (torch.float16, torch.float32):
        stored = np.float16 if dtype == torch.float16 else np.float32
        values = np.random.uniform(min_value, max_value, shape).astype(stored)
    else:
        npu_format = torch_npu.Format.UNDEFINED
        low, high = (0, 1) if dtype == torch.bool else (min_value, max_value)
        values = np.random.randint(low, high + 1, shape)
        values = values.astype(bool if dtype == torch.bool else np.int32)
    if no_zero:
        values[values == 0] = 1
    return _on_both(values, npu_format, device)


def test_2args_broadcast(fn: Callable[..., torch.Tensor]) -> list[list[NDArray[Any]]]:
    """The CPU's and the device's results of a binary function, for two ways of broadcasting."""
    results = []
    for shapes in [((2, 3, 4, 5), (1, 1, 1)), ((2, 3, 4, 5), (4, 5))]:
        pairs = [_on_both(np.random.rand(*shape).astype(np.float32)) for shape in shapes]
        results.append([fn(*operands).cpu().numpy() for operands in zip(*pairs, strict=True)])
    return results


test_2args_broadcast.__test__ = False  # type: ignore[attr-defined]


class _SkipWhenRun:
    """A decorator that decides only when the test runs, so that importing starts no device."""

    def reason_to_skip(self) -> str | None:
        raise NotImplementedError

    def __call__(self, test: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(test)
        def run_or_skip(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if reason := self.reason_to_skip():
                raise unittest.SkipTest(reason)
            return test(*args, **kwargs)

        return run_or_skip


class SupportedDevices(_SkipWhenRun):
    """Takes chip families, such as "Ascend910B", "Ascend910_93", "Ascend310P" and "Ascend950"."""

    def __init__(self, supported_devices: Sequence[str]) -> None:
        self.supported_devices = supported_devices

    def reason_to_skip(self) -> str | None:
        """The families wanted and the chip found, or None if it is of one of them."""
        chip = npu.get_device_name(0)
        family = next((f for f in ("Ascend910_93", "Ascend950") if chip.startswith(f)), chip[:10])
        if family in self.supported_devices:
            return None
        return f"needs one of {self.supported_devices}, but the chip is {chip}"


class SkipIfNotGteCANNVersion(_SkipWhenRun):
    """Decorator that skips a test if the presented CANN is older than `base_version`."""

    def __init__(self, base_version: str, module: str = "CANN") -> None:
        self.base_version = base_version
        self.module = module

    def reason_to_skip(self) -> str | None:
        """The release that is needed, or None if the presented one will do."""
        if _is_gte_cann_version(self.base_version, self.module):
            return None
        return f"needs {self.module} {self.base_version} or later"


class SkipIfNoLapack(_SkipWhenRun):
    """Decorator for a test whose CPU reference needs linear algebra from LAPACK."""

    def reason_to_skip(self) -> str | None:
        """None if PyTorch was built with LAPACK."""
        return None if torch._C.has_lapack else "needs a PyTorch with LAPACK"
