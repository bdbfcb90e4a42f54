"""What every format of the report is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from softnpu.checker.findings import Finding, Severity
from softnpu.checker.machine import Machine


@dataclass(frozen=True)
class Outcome:
    """The state of a `Report`."""

    machine: Machine
    has_checked: bool  # False if no process loaded the device
    findings: Sequence[Finding]  # those to show
    counts: Mapping[Severity, int]  # with the notes, even if those are not shown
    silenced: int
    peak_memory_bytes: int
    peak_memory_by_device: Mapping[str, int]
