import json
from pathlib import Path

import pytest

from softnpu.__main__ import main

pytest.register_assert_rewrite("tests.checker.programs")


@pytest.fixture
def check(tmp_path, monkeypatch, capfd):
    """Runs the command, and returns its status, its output and its JSON."""

    def run(*arguments):
        status = main(["check", "--json", "report.json", *map(str, arguments)])
        return status, capfd.readouterr(), json.loads(Path("report.json").read_text())

    monkeypatch.chdir(tmp_path)
    return run
