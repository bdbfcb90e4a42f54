"""The torches that the wheel serves, and an environment for each under build/."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build"
OWN_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Torch:
    series: str
    # conda-forge's release. Without one, the torch is this Python's own.
    release: str | None = None
    python: str = "3.11"
    # The versions of pybind11 that builds of this torch have, as each needs a backend.
    pybind11: tuple[str, ...] = ("3.0.1",)


TORCHES = [
    Torch("2.7", "2.7.1", pybind11=("2.13.6", "3.0.1")),  # PyPI's build, and conda-forge's
    Torch("2.8", "2.8.0", pybind11=("2.13.6",)),
    Torch("2.9", "2.9.1"),
    Torch("2.10", "2.10.0"),
    Torch("2.12", "2.12.1"),
    Torch("2.13", python=OWN_PYTHON),
    Torch("2.14", "2.14.1", python="3.13", pybind11=("3.1.0", "3.0.1")),  # PyPI's, conda-forge's
]


def run(*command, **options):
    if subprocess.run(list(map(str, command)), **options).returncode:
        sys.exit(f"This failed: {' '.join(map(str, command))}")


def named(version):
    for torch in TORCHES:
        if version in (torch.series, torch.release, f"{torch.series}.0"):
            return torch
    known = ", ".join(torch.series for torch in TORCHES)
    sys.exit(f"The wheel serves torch {known}, and not {version}. `softnpu build` serves others.")


def conda_python(folder, *packages):
    """The interpreter of an environment with these packages of conda-forge's."""
    done = folder / ".complete"
    if not done.exists() or done.read_text() != repr(packages):
        if shutil.which("micromamba") is None:
            sys.exit(f"Install micromamba, which fetches {packages[0]} from conda-forge.")
        shutil.rmtree(folder, ignore_errors=True)
        channel = ["--override-channels", "--channel=conda-forge"]
        run("micromamba", "create", "--quiet", "--yes", *channel, "-p", folder, *packages, "pip")
        done.write_text(repr(packages))
    return folder / "bin/python"


def python_with(torch):
    """An interpreter whose environment holds this torch."""
    if torch.release is None:
        return Path(sys.executable)
    # Kineto's headers include fmt's, which the older packages do not bring.
    packages = [f"pytorch-cpu={torch.release}", f"python={torch.python}", "fmt"]
    return conda_python(BUILD / f"torch/{torch.series}", *packages)


def python_of(version):
    if version == OWN_PYTHON:
        return Path(sys.executable)
    return conda_python(BUILD / f"python/{version}", f"python={version}")
