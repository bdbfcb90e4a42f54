"""Upstream's two variables that turn a finding into an exception at its call.

A rule names one of these functions as a problem's `switch`. It returns the error to raise, if any.
"""

import functools
import os
import sys

from softnpu.checker.findings import Finding
from softnpu.checker.output import text

_SANITIZER = "TORCH_NPU_SANITIZER"
_NO_FALLBACK = "TORCH_NPU_FALLBACK_CPU_DISABLE"


@functools.cache
def _is_on(variable: str) -> bool:
    value = os.environ.get(variable) or "0"
    # Upstream's sanitizer takes any value.
    if value not in ("0", "1") and variable != _SANITIZER:
        raise ValueError(f"{variable} must be 0 or 1, but is {value!r}")
    return value != "0"


def any_is_on() -> bool:
    """Read both variables, once, when the device is loaded. A bad value raises ValueError."""
    return _is_on(_SANITIZER) | _is_on(_NO_FALLBACK)


def refuse_fallback(finding: Finding) -> Exception | None:
    """Refuse the call if the fallback to the host is disabled."""
    if not _is_on(_NO_FALLBACK):
        return None
    return RuntimeError(f"{finding.summary}. CPU fallback is disabled by {_NO_FALLBACK}=1.")


def _as_race(finding: Finding) -> str:
    return f"NPUSanitizer found a possible data race.\n{text.describe(finding)}"


def print_race(finding: Finding) -> None:
    """Print the finding if the sanitizer is on, and let the program go on."""
    if _is_on(_SANITIZER):
        print(_as_race(finding), file=sys.stderr)


def refuse_race(finding: Finding) -> Exception | None:
    """Print the finding and refuse the call, if the sanitizer is on."""
    if not _is_on(_SANITIZER):
        return None
    from torch.cuda._sanitizer import CUDASanitizerErrors, SynchronizationError

    print_race(finding)
    return CUDASanitizerErrors([SynchronizationError(_as_race(finding))])
