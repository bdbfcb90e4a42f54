"""The files of a run's folder, under the names that upstream gives them."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

RECORDING = "FRAMEWORK/trace.json"
_PRIVATE_USE_1 = 20  # c10::DeviceType, as a trace numbers it
# A name has a line to itself, or with an older torch stands between "cat" and "pid".
_NAME_LINE = re.compile(
    r'^( *(?:"ph": "X", "cat": "\w*", )?"name": ")(?!.*", "ph": ")(.*)("(?:,|, "pid": .*)?)$',
    re.MULTILINE,
)
_BARE_QUOTE = re.compile(r'(?<!\\)"')
_Events = list[dict[str, Any]]
_Rows = Iterator[Iterable[object]]


def read_trace(file: Path) -> str:
    """Kineto does not escape the quotes in an event's name."""
    return _NAME_LINE.sub(
        lambda line: line[1] + _BARE_QUOTE.sub(r'\\"', line[2]) + line[3],
        file.read_text(encoding="utf-8"),
    )


def _kernel_details(kernels: _Events) -> _Rows:
    yield "Device_id", "Stream ID", "Name", "Start Time(us)", "Duration(us)"
    for kernel in kernels:
        yield kernel["pid"], kernel["tid"], kernel["name"], kernel["ts"], kernel["dur"]


def _op_statistic(kernels: _Events) -> _Rows:
    times = (f"{name} Time(us)" for name in ("Total", "Min", "Avg", "Max"))
    yield "Device_id", "OP Type", "Count", *times, "Ratio(%)"
    groups = defaultdict(list)
    for kernel in kernels:
        groups[kernel["pid"], kernel["name"]].append(kernel["dur"])
    whole = sum(kernel["dur"] for kernel in kernels) or 1
    for key, durations in sorted(groups.items(), key=lambda group: -sum(group[1])):
        total, count = sum(durations), len(durations)
        figures = total, min(durations), total / count, max(durations), 100 * total / whole
        yield *key, count, *(round(figure, 3) for figure in figures)


def _memory_record(changes: _Events) -> _Rows:
    yield "Timestamp(us)", "Total Allocated(MB)", "Total Reserved(MB)", "Device Type"
    for change in changes:
        facts = change["args"]
        sizes = facts["Total Allocated"] / 2**20, facts["Total Reserved"] / 2**20
        yield change["ts"], *sizes, f"NPU:{facts['Device Id']}"


def write_reports(run: Path) -> None:
    """Turn the recording in `run` into a trace and CSV tables, in ASCEND_PROFILER_OUTPUT."""
    trace = read_trace(run / RECORDING)
    events = json.loads(trace)["traceEvents"]
    events.sort(key=lambda event: event.get("ts", 0))
    kernels = [event for event in events if event.get("cat") == "kernel"]
    changes = [e for e in events if e.get("args", {}).get("Device Type") == _PRIVATE_USE_1]
    tables = {"kernel_details": _kernel_details(kernels), "op_statistic": _op_statistic(kernels)}
    if changes:
        tables["memory_record"] = _memory_record(changes)

    output = run / "ASCEND_PROFILER_OUTPUT"
    output.mkdir(exist_ok=True)
    (output / "trace_view.json").write_text(trace, encoding="utf-8")
    for name, rows in tables.items():
        with open(output / f"{name}.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
