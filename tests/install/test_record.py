"""The record under the name torch-npu, and `softnpu pin`."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from softnpu.__main__ import main
from softnpu._install import record
from tests.support import ROOT, run_python

RELEASE = re.match(r"\d+\.\d+\.\d+", torch.__version__)[0]
ASK = """
    from importlib.metadata import version
    import sys
    before = version("torch_npu"), version("torch-npu")
    assert "torch" not in sys.modules
    import torch_npu
    print(*before, torch_npu.__version__)
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder with a fresh record, which comes before the installed one."""
    shutil.copy(ROOT / "packaging/torch_npu.egg-info", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path


def test_the_version_follows_torch_before_anything_is_imported(site):
    assert run_python(ASK).stdout.split() == [RELEASE] * 3


def test_a_pin_for_this_torch_is_presented(site):
    assert main(["pin", f"{RELEASE}.post4"]) == 0
    assert run_python(ASK).stdout.split() == [f"{RELEASE}.post4"] * 3


def test_a_pin_for_another_torch_is_not_presented(site):
    main(["pin", "2.10.0.post4"])
    assert record.presented_version("2.10.0+cpu") == "2.10.0.post4"
    assert record.presented_version("2.14.1+cu130") == "2.14.1"
    assert record.presented_version("2.15.0.dev20270101") == "2.15.0"


def test_pip_counts_a_pin_as_met(site):
    install = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-index", "--no-deps"]
    install.append("torch-npu==2.10.0.post4")
    assert subprocess.run(install, capture_output=True).returncode == 1
    main(["pin", "2.10.0.post4"])
    assert "already satisfied" in subprocess.check_output(install, text=True)


def test_a_pin_leaves_linked_copies_alone(site):
    os.link(site / "torch_npu.egg-info", site / "cached")
    main(["pin", "2.10.0.post4"])
    assert "post4" not in (site / "cached").read_text()


@pytest.mark.parametrize("version", ["", "latest", "2", "2.10.0\nName: other", "==2.10.0"])
def test_a_malformed_version_changes_nothing(site, capsys, version):
    before = (site / "torch_npu.egg-info").read_text()
    assert main(["pin", version]) == 2
    assert "is not a version" in capsys.readouterr().err
    assert (site / "torch_npu.egg-info").read_text() == before


def test_starting_python_imports_next_to_nothing():
    code = "import sys; print(*(name for name in sys.modules if name.startswith('softnpu')))"
    light = {"softnpu", "softnpu._version", "softnpu._install", "softnpu._install.record_hook"}
    assert set(run_python(code).stdout.split()) == light
