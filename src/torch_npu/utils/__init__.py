"""What upstream tells of its environment: here, only the CANN version."""

from softnpu._backend.npu.utils import get_cann_version
from torch_npu.utils import collect_env

__all__ = ["collect_env", "get_cann_version"]
