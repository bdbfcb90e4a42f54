"""The report of a check, which gathers the findings of all its processes."""

import dataclasses
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from softnpu.checker.findings import SEVERITIES, Finding, Severity
from softnpu.checker.output import json, text
from softnpu.checker.output.outcome import Outcome
from softnpu.checker.settings import Settings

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
        """The findings that would fail on the chip."""
        return self._with_severity("error")

    @property
    def warnings(self) -> list[Finding]:
        """The findings that would run on the chip, but slowly or with less precision."""
        return self._with_severity("warning")

    @property
    def peak_memory_bytes(self) -> int:
        """The highest of any device."""
        return max(self.peak_memory_by_device.values(), default=0)

    def to_json(self) -> dict[str, Any]:
        """What `softnpu check --json` writes, as a dictionary."""
        return json.render(self._outcome())

    def to_text(self, colour: bool = False) -> str:
        """What `softnpu check` prints."""
        return text.render(self._outcome(), colour)

    def __str__(self) -> str:
        return self.to_text()

    def _outcome(self) -> Outcome:
        return Outcome(
            machine=self._settings.machine,
            has_checked=self._has_checked,
            findings=self.findings,
            counts={severity: len(self._with_severity(severity)) for severity in SEVERITIES},
            silenced=len(self._silenced),
            peak_memory_bytes=self.peak_memory_bytes,
            peak_memory_by_device=self.peak_memory_by_device,
        )

    def _show(self) -> None:
        print(self.to_text(text.wants_colour(sys.stderr)), file=sys.stderr)

    def _with_severity(self, severity: Severity) -> list[Finding]:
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
            if finding.magnitude > first.magnitude:
                first = dataclasses.replace(
                    first,
                    summary=finding.summary,
                    remarks=finding.remarks,
                    magnitude=finding.magnitude,
                )
            self._shown[key] = dataclasses.replace(first, count=count, other_places=places)
