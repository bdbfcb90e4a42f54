"""Helpers for tests that need several devices."""

from torch_npu import npu
from torch_npu.testing.common_utils import _SkipWhenRun


class skipIfUnsupportMultiNPU(_SkipWhenRun):
    def __init__(self, npu_number_needed: int) -> None:
        self.needed = npu_number_needed

    def reason_to_skip(self) -> str | None:
        count = npu.device_count()
        return None if count >= self.needed else f"needs {self.needed} devices, but has {count}"
