"""Where some clients look for the CANN version."""

from softnpu._backend.npu.utils import get_cann_version

__all__ = ["get_cann_version"]
