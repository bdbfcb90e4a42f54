"""`softnpu stand-ins`, on folders that stand for an environment's."""

import os
import subprocess
import sysconfig

import pytest

from softnpu.__main__ import main
from tests.support import run_python


@pytest.fixture
def folders(tmp_path, monkeypatch):
    paths = {name: tmp_path / f"the {name}" for name in ("purelib", "scripts")}
    for path in paths.values():
        path.mkdir()
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(paths[name]))
    return paths["purelib"], paths["scripts"]


def npu_smi(*arguments, path, **environment):
    environment |= {"PATH": os.pathsep.join(map(str, path))}
    return subprocess.run(
        ["npu-smi", *arguments], env=os.environ | environment, capture_output=True, text=True
    )


def file_of_fla_npu(packages):
    code = (
        f"import site; site.addsitedir({str(packages)!r}); import fla_npu; print(fla_npu.__file__)"
    )
    return run_python(code).stdout


def test_they_come_and_go(folders):
    packages, programs = folders
    assert main(["stand-ins"]) == 0
    assert "_stand_ins" in file_of_fla_npu(packages)
    board = npu_smi(
        "info", "-t", "board", "-i", "1", path=[programs], SOFTNPU_CHIP="Ascend910_9391"
    )
    assert " ".join(board.stdout.split()) == "NPU ID : 1 NPU Name : 9391 Chip Name : Ascend910"
    assert npu_smi("info", path=[programs], SOFTNPU_DEVICES="0").returncode == 1
    assert main(["stand-ins", "--remove"]) == 0
    assert [*packages.iterdir(), *programs.iterdir()] == []


def test_a_real_one_wins_and_is_never_overwritten(folders, tmp_path):
    packages, programs = folders
    main(["stand-ins"])
    (packages / "fla_npu.py").touch()
    assert file_of_fla_npu(packages).startswith(str(packages))
    real = tmp_path / "npu-smi"
    real.write_text('#!/bin/sh\necho "real $1"\n')
    real.chmod(0o755)
    assert npu_smi("info", path=[programs, tmp_path]).stdout == "real info\n"
    real.replace(programs / "npu-smi")
    main(["stand-ins"])
    main(["stand-ins", "--remove"])
    assert npu_smi("info", path=[programs]).stdout == "real info\n"
