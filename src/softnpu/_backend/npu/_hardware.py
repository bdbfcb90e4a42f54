"""Names that need the chip, its driver or CANN. Calling one says which."""

from collections.abc import Callable
from typing import NoReturn

__all__ = [
    "NPUPluggableAllocator",
    "change_current_allocator",
    "check_uce_in_memory",
    "current_blas_handle",
    "finalize_dump",
    "get_npu_overflow_flag",
    "init_dump",
    "npurt",
    "obfuscation_calculate",
    "obfuscation_finalize",
    "obfuscation_initialize",
    "restart_device",
    "set_dump",
    "stop_device",
    "stress_detect",
    "utilization",
]


def _needs(name: str, what: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"torch.npu.{name} needs {what}, which softnpu does not have.")

    refuse.__name__ = refuse.__qualname__ = name
    refuse.__doc__ = f"Raises NotImplementedError, because it needs {what}."
    return refuse


_DUMP = "CANN's dump of operator data"
_FAULTS = "the driver's handling of hardware faults"
_OBFUSCATION = "the chip's model obfuscation engine"

change_current_allocator = _needs("change_current_allocator", "the driver's memory interface")
check_uce_in_memory = _needs("check_uce_in_memory", _FAULTS)
current_blas_handle = _needs("current_blas_handle", "CANN's BLAS library")
finalize_dump = _needs("finalize_dump", _DUMP)
get_npu_overflow_flag = _needs("get_npu_overflow_flag", "the overflow register of older chips")
init_dump = _needs("init_dump", _DUMP)
npurt = _needs("npurt", "CANN's runtime library")
obfuscation_calculate = _needs("obfuscation_calculate", _OBFUSCATION)
obfuscation_finalize = _needs("obfuscation_finalize", _OBFUSCATION)
obfuscation_initialize = _needs("obfuscation_initialize", _OBFUSCATION)
restart_device = _needs("restart_device", _FAULTS)
set_dump = _needs("set_dump", _DUMP)
stop_device = _needs("stop_device", _FAULTS)
stress_detect = _needs("stress_detect", _FAULTS)
utilization = _needs("utilization", "the chip's performance counters")


class NPUPluggableAllocator:
    """A class, because clients name it in annotations."""

    __init__ = _needs("NPUPluggableAllocator", "the driver's memory interface")
