"""Findings as a compiler would print them."""

import os
from collections.abc import Mapping
from typing import TextIO

from softnpu.checker.findings import Finding, Line, format_size

_STYLES = {"error": "1;31", "warning": "1;33", "note": "1;36", "bold": "1", "margin": "34"}
_PLACES_SHOWN = 3


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _styled(text: str, style: str, colour: bool) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if colour else text


def _short(line: Line) -> str:
    try:
        return str(line).removeprefix(os.path.join(os.getcwd(), ""))
    except FileNotFoundError:  # the program has removed its folder
        return str(line)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe(finding: Finding, colour: bool = False) -> str:
    def quoted(line: Line) -> list[str]:
        return (
            [f"{_styled(f'{line.number:6} |', 'margin', colour)} {line.code}"] if line.code else []
        )

    def labelled(label: str, text: str) -> str:
        return f"{_styled(f'{label:>7}:', 'margin', colour)} {text}"

    label = _styled(f"{finding.severity}[{finding.rule}]:", finding.severity, colour)
    repeats = f" ({_counted(finding.count, 'time')})" if finding.count > 1 else ""
    place = _styled(f"{_short(finding.place)}:", "bold", colour)
    lines = [f"{place} {label} {finding.summary}{repeats}", *quoted(finding.place)]
    if finding.library.file:
        lines += [labelled("inside", _short(finding.library)), *quoted(finding.library)]
    for remark in finding.remarks:
        where = f"{_short(remark.line)}: " if remark.line.file else ""
        lines += [f"  {where}{remark.text}", *quoted(remark.line)]
        if remark.library.file:
            lines += [labelled("inside", _short(remark.library)), *quoted(remark.library)]
    if others := finding.other_places:
        more = " and more" if len(others) > _PLACES_SHOWN else ""
        lines.append(labelled("also at", ", ".join(map(_short, others[:_PLACES_SHOWN])) + more))
    return "\n".join([*lines, labelled("mend", finding.mend), labelled("source", finding.source)])


def tally(
    chip: str, counts: Mapping[str, int], silenced: int, shows_notes: bool, colour: bool
) -> str:
    parts = [_counted(count, name) for name, count in counts.items() if count or name != "note"]
    if counts["note"] and not shows_notes:
        parts[-1] += " (not shown)"
    if silenced:
        parts.append(f"{silenced} silenced")
    return _styled(f"softnpu: {', '.join(parts)} for the {chip}", "bold", colour)


def peaks(by_device: Mapping[str, int], memory: int) -> str:
    lines = [
        f"Peak memory of {device}: {format_size(peak)} of {format_size(memory)}"
        for device, peak in by_device.items()
    ]
    return "\n".join(lines) or "Peak memory: no tensor was on a device"
