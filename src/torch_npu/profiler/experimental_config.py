"""The settings of the chip's counters. Clients pass them, but few have a meaning here."""

import dataclasses
import warnings
from collections.abc import Sequence


class ProfilerLevel:
    """How much detail the chip collects. Every level records the same here."""

    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"
    Level_none = "Level_none"


class AiCMetrics:
    """The groups of the chip's hardware counters. None is collected here."""

    AiCoreNone = "ACL_AICORE_NONE"
    ArithmeticUtilization = "ACL_AICORE_ARITHMETIC_UTILIZATION"
    L2Cache = "ACL_AICORE_L2_CACHE"
    Memory = "ACL_AICORE_MEMORY_BANDWIDTH"
    MemoryAccess = "ACL_AICORE_MEMORY_ACCESS"
    MemoryL0 = "ACL_AICORE_L0B_AND_WIDTH"
    MemoryUB = "ACL_AICORE_MEMORY_UB"
    PipeUtilization = "ACL_AICORE_PIPE_UTILIZATION"
    ResourceConflictRatio = "ACL_AICORE_RESOURCE_CONFLICT_RATIO"


class ExportType:
    """The forms of the reports. Only text is written, and `Db` warns."""

    Db = "db"
    Text = "text"


class HostSystem:
    """The host's resources that upstream can sample. None is sampled here."""

    CPU = "cpu"
    DISK = "disk"
    MEM = "mem"
    NETWORK = "network"
    NUMA = "numa"
    OSRT = "osrt"


def _members(kind: type) -> set[str]:
    return {value for name, value in vars(kind).items() if not name.startswith("_")}


def supported_profiler_level() -> set[str]:
    """The values that `_ExperimentalConfig` accepts as `profiler_level`."""
    return _members(ProfilerLevel)


def supported_ai_core_metrics() -> set[str]:
    """The values that `_ExperimentalConfig` accepts as `aic_metrics`."""
    return _members(AiCMetrics)


def supported_export_type() -> set[str]:
    """The values that `_ExperimentalConfig` accepts as `export_type`."""
    return _members(ExportType)


def _checked(name: str, given: object, kind: type) -> Sequence[object]:
    """`given` is a member of `kind`, a list of them, or None."""
    values = given if isinstance(given, list | tuple) else [] if given is None else [given]
    for value in values:
        if not isinstance(value, str) or value not in _members(kind):
            raise ValueError(f"{name} must be a member of {kind.__name__}, but is {value!r}")
    return values


def _check_export_type(export_type: str | list[str] | None) -> None:
    if ExportType.Db in _checked("export_type", export_type, ExportType):
        warnings.warn("export_type: softnpu writes text files, and no database", stacklevel=3)


@dataclasses.dataclass
class _ExperimentalConfig:
    profiler_level: str = ProfilerLevel.Level0
    aic_metrics: str = AiCMetrics.PipeUtilization
    l2_cache: bool = False
    msprof_tx: bool = False
    mstx: bool = False
    data_simplification: bool = True
    record_op_args: bool = False
    op_attr: bool = False
    gc_detect_threshold: float | None = None
    export_type: str | list[str] = ExportType.Text
    host_sys: list[str] | None = None
    mstx_domain_include: list[str] | None = None
    mstx_domain_exclude: list[str] | None = None
    sys_io: bool = False
    sys_interconnection: bool = False

    def __post_init__(self) -> None:
        _checked("profiler_level", self.profiler_level, ProfilerLevel)
        _checked("aic_metrics", self.aic_metrics, AiCMetrics)
        _checked("host_sys", self.host_sys, HostSystem)
        _check_export_type(self.export_type)
        for name in ("mstx_domain_include", "mstx_domain_exclude"):
            if isinstance(getattr(self, name), str):
                raise TypeError(f"{name} must be a list of names, not a string")

    def _shows_domain(self, domain: str) -> bool:
        if self.mstx_domain_include:
            return domain in self.mstx_domain_include
        return domain not in (self.mstx_domain_exclude or ())
