"""Joins a process to the check that its environment asks for."""

import functools
import os

from softnpu.checker.notice import VARIABLE, posted_by_an_ancestor

_VARIABLES = (VARIABLE, "TORCH_NPU_SANITIZER", "TORCH_NPU_FALLBACK_CPU_DISABLE")


@functools.cache
def start_requested_check() -> None:
    """Start the checker, once, on a loaded device. If nothing asks for it, it is not imported."""
    posted = None if VARIABLE in os.environ else posted_by_an_ancestor()
    if posted or any(map(os.environ.get, _VARIABLES)):
        from softnpu.checker.session import start_from_environment

        start_from_environment(posted)
