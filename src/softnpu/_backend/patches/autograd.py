"""The thread that backward runs on."""

from typing import Any

import torch
from torch._subclasses import FakeTensor

import softnpu._C as _C


class _CallingThreadEngine(torch._C._ImperativeEngine):
    """Runs backward on the thread that asked for it, once the device is in use.

    A device thread would start a second OpenMP team. With more threads than cores, libgomp stops
    spinning, and every parallel region of the process then pays for a wake-up.
    """

    def run_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        _C.start_autograd_engine()
        # Fake tensors may name the device without initializing it.
        may_use_device = _C.is_initialized() or any(isinstance(x, FakeTensor) for x in tensors)
        if not (may_use_device and torch._C._is_multithreading_enabled()):
            return super().run_backward(tensors, *args, **kwargs)
        torch._C._set_multithreading_enabled(False)
        try:
            return super().run_backward(tensors, *args, **kwargs)
        finally:
            torch._C._set_multithreading_enabled(True)


def run_backward_on_the_calling_thread() -> None:
    """Replace autograd's engine, which would start a thread for each device."""
    torch.autograd.Variable._execution_engine = _CallingThreadEngine()
