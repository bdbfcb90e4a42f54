"""Where some clients look for the CANN version."""

from torch_npu.npu.utils import get_cann_version

__all__ = ["get_cann_version"]
