"""Describes the device to Triton. It is active where no driver for a GPU is."""

import sys
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase

from softnpu._backend import load
from softnpu._backend.import_hook import import_after


def _first_configuration(call: Any, *, quantiles: list[float], **options: Any) -> list[float]:
    """Gives `triton.autotune` equal times. Those of this processor say nothing about a chip."""
    return [1.0] * len(quantiles)


class NpuDriver(DriverBase):  # type: ignore[misc]
    """Triton makes one when a kernel is first launched."""

    def __init__(self) -> None:
        from softnpu._backend import npu
        from softnpu._backend.patches import triton_language
        from softnpu._backend.triton import launcher

        triton_language.accept_what_triton_ascend_does()
        self.utils = launcher
        self.launcher_cls = launcher.Launcher
        self.get_current_device = npu.current_device
        self.set_current_device = npu.set_device
        self.get_current_stream = lambda device=None: npu.current_stream(device).npu_stream
        self.get_device_interface = lambda: npu
        # For `triton.testing.do_bench`. No cache is flushed.
        self.get_empty_cache_for_benchmark = lambda: None
        self.clear_cache = lambda cache: None

    @classmethod
    def is_active(cls) -> bool:
        """Triton refuses to choose between two, so a real device comes first."""
        from triton.backends import backends

        others = (it.driver for name, it in backends.items() if name != "cpu")
        if sys.modules.get("torch_npu", ...) is None or any(
            driver is not cls and driver.is_active() for driver in others
        ):
            return False
        try:
            load()
        except ImportError:
            return False
        from softnpu._backend import npu

        return npu.is_available()

    def get_current_target(self) -> GPUTarget:
        """The presented chip. vLLM asks before it forks, so this must not start the device."""
        from softnpu import _C

        return GPUTarget("npu", _C.chip_name(), 1)

    def get_active_torch_device(self) -> Any:
        """The current npu device."""
        import torch

        return torch.device("npu", self.get_current_device())

    def map_python_to_cpp_type(self, ty: str) -> str:
        """Only ahead-of-time compilation asks."""
        raise NotImplementedError("Triton on npu does not compile kernels ahead of time")

    def get_benchmarker(self) -> Any:
        """The timer of `triton.autotune`."""
        return _first_configuration


import_after("triton.language", "softnpu._backend.triton.cann")
