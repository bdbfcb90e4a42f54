"""The report for programs."""

import json

from tests.checker.programs import TWO_WARNINGS, check_source


def test_the_json_keeps_the_fields_of_format_1(tmp_path):
    stored = json.loads(json.dumps(check_source(tmp_path, TWO_WARNINGS).to_json()))
    assert stored["format_version"] == 1
    assert stored["peak_memory_bytes"] == max(stored["peak_memory_bytes_by_device"].values())
    assert stored.keys() >= {"chip", "notes", "silenced", "memory_bytes"}
    first = stored["findings"][0]
    assert {name: first.pop(name) for name in ("rule", "severity", "operator", "file", "line")} == {
        "rule": "host-fallback",
        "severity": "warning",
        "operator": "aten::fmax",
        "file": str(tmp_path / "program.py"),
        "line": 5,
    }
    assert first.keys() >= {"count", "message", "source", "mend", "related"}
    assert first["fix"] == first["mend"] != ""
