"""Upstream's two variables that turn a finding into an exception at its call."""

import functools
import os
import sys

from softnpu.checker import text
from softnpu.checker.findings import Finding

_SANITIZER = "TORCH_NPU_SANITIZER"
_NO_FALLBACK = "TORCH_NPU_FALLBACK_CPU_DISABLE"


@functools.cache
def _is_on(variable: str) -> bool:
    value = os.environ.get(variable) or "0"
    # Upstream's sanitizer takes any value.
    if value not in ("0", "1") and variable != _SANITIZER:
        raise ValueError(f"{variable} must be 0 or 1, but is {value!r}")
    return value != "0"


# Read once, when torch_npu is imported.
def any_is_on() -> bool:
    return _is_on(_SANITIZER) | _is_on(_NO_FALLBACK)


def answer(kind: str, finding: Finding) -> Exception | None:
    """The error that the call is to raise."""
    if finding.rule == "host-fallback" and _is_on(_NO_FALLBACK):
        return RuntimeError(f"{finding.summary}. CPU fallback is disabled by {_NO_FALLBACK}=1.")
    if kind not in ("race", "unrecorded") or not _is_on(_SANITIZER):
        return None
    from torch.cuda._sanitizer import CUDASanitizerErrors, SynchronizationError

    described = f"NPUSanitizer found a possible data race.\n{text.describe(finding)}"
    print(described, file=sys.stderr)
    return CUDASanitizerErrors([SynchronizationError(described)]) if kind == "race" else None
