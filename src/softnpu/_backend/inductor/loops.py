"""Lets a graph capture Inductor's C++ loops, which compiled code calls without the dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from softnpu import _C


def capturable(loop: Callable[..., None], written: Sequence[int]) -> Callable[..., None]:
    """`loop` itself, except during a capture. `written` has positions among its tensors."""
    if not _C.is_capturing():
        return loop

    def record(*arguments: Any) -> None:
        tensors = [it for it in arguments if isinstance(it, Tensor)]
        numbers = arguments[len(tensors) :]  # Inductor passes them last
        if any(tensor.device.type == "npu" for tensor in tensors):
            _C.record_kernel(
                "inductor::loop", tensors, written, lambda given: loop(*given, *numbers)
            )
        else:
            loop(*arguments)

    return record
