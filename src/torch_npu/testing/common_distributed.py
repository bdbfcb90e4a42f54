"""Helpers for tests that need several devices."""

from torch_npu import npu
from torch_npu.testing.common_utils import _SkipWhenRun


class skipIfUnsupportMultiNPU(_SkipWhenRun):
    """Decorator that skips a test on fewer devices than `npu_number_needed`."""

    def __init__(self, npu_number_needed: int) -> None:
        self.needed = npu_number_needed

    def reason_to_skip(self) -> str | None:
        """How many devices are needed and present, or None if there are enough."""
        count = npu.device_count()
        return None if count >= self.needed else f"needs {self.needed} devices, but has {count}"
