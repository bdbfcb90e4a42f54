"""The outcome of a check."""

import dataclasses
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from softnpu.checker import text
from softnpu.checker.findings import Finding
from softnpu.checker.settings import Settings

FORMAT_VERSION = 1
_PLACES_KEPT = 20


class Report:
    """The findings of a check, in the order in which they first came, with repeats folded."""

    def __init__(self, settings: Settings, *, has_checked: bool = True) -> None:
        self._settings = settings
        self._shown: dict[tuple[str, str], Finding] = {}
        self._silenced: set[tuple[str, str]] = set()
        self._has_checked = has_checked
        self.chip = settings.machine.chip
        self.peak_memory_by_device: dict[str, int] = {}

    @property
    def findings(self) -> list[Finding]:
        """Errors and warnings, and notes if they were asked for."""
        return [it for it in self._shown.values() if self._settings.notes or it.severity != "note"]

    @property
    def errors(self) -> list[Finding]:
        return self._with_severity("error")

    @property
    def warnings(self) -> list[Finding]:
        return self._with_severity("warning")

    @property
    def peak_memory_bytes(self) -> int:
        """The highest of any device."""
        return max(self.peak_memory_by_device.values(), default=0)

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "chip": self.chip,
            "findings": [_fields_of(finding) for finding in self.findings],
            "checked": self._has_checked,
            "notes": len(self._with_severity("note")),
            "silenced": len(self._silenced),
            "memory_bytes": self._settings.machine.memory,
            "peak_memory_bytes": self.peak_memory_bytes,
            "peak_memory_bytes_by_device": self.peak_memory_by_device,
        }

    def __str__(self) -> str:
        return self.to_text()

    def to_text(self, colour: bool = False) -> str:
        if not self._has_checked:
            return "softnpu: nothing was checked, since no process of the program loaded the device"
        counts = {name: len(self._with_severity(name)) for name in ("error", "warning", "note")}
        parts = [text.describe(finding, colour) for finding in self.findings]
        parts.append(
            text.tally(self.chip, counts, len(self._silenced), self._settings.notes, colour)
        )
        peaks = text.peaks(self.peak_memory_by_device, self._settings.machine.memory)
        return "\n\n".join(parts) + "\n" + peaks

    def _show(self) -> None:
        print(self.to_text(text.wants_colour(sys.stderr)), file=sys.stderr)

    def _with_severity(self, severity: str) -> list[Finding]:
        return [it for it in self._shown.values() if it.severity == severity]

    def _read(self, entries: Iterable[Mapping[str, Any]]) -> None:
        peaks = self.peak_memory_by_device
        for entry in entries:
            if "started" in entry:
                self._has_checked = True
            elif "peak" in entry:
                device = f"npu:{entry['device']}"
                peaks[device] = max(peaks.get(device, 0), entry["peak"])
            else:
                self._add(Finding.from_fields(entry["finding"]), entry["is_silenced"])
        self.peak_memory_by_device = dict(sorted(peaks.items(), key=lambda it: int(it[0][4:])))

    def _add(self, finding: Finding, is_silenced: bool) -> None:
        key = finding.rule, finding.topic
        if is_silenced or self._settings.ignores(finding):
            self._silenced.add(key)
        elif (first := self._shown.get(key)) is None:
            self._shown[key] = finding
        else:
            places = first.other_places
            for place in (finding.place, finding.library):
                is_new = place.file and place not in (first.place, first.library, *places)
                if is_new and len(places) < _PLACES_KEPT:
                    places += (place,)
            count = first.count + finding.count
            if finding.gravity > first.gravity:
                first = dataclasses.replace(
                    first, summary=finding.summary, remarks=finding.remarks, gravity=finding.gravity
                )
            self._shown[key] = dataclasses.replace(first, count=count, other_places=places)


def _fields_of(finding: Finding) -> dict[str, Any]:
    names = ("rule", "severity", "operator", "file", "line", "count", "message", "source", "mend")
    related = [(remark.line, remark.text) for remark in finding.remarks]
    libraries = [finding.library, *(remark.library for remark in finding.remarks)]
    related += [(line, "inside this library") for line in libraries if line.file]
    related += [(place, "repeated here") for place in finding.other_places]
    return {name: getattr(finding, name) for name in names} | {
        "related": [{"file": it.file, "line": it.number, "message": why} for it, why in related]
    }
