"""`softnpu build`: compiles the backend for the torch in use, into the user's cache."""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

_OLDEST_CMAKE = (3, 24)
_BAR_WIDTH = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options that `run` takes."""
    parser.add_argument("--force", action="store_true", help="even if there is a backend")


def _show_progress(done: int, total: int) -> None:
    bar = "#" * (_BAR_WIDTH * done // total)
    # A log gets a line for each tenth.
    if sys.stderr.isatty() or 10 * done // total > 10 * (done - 1) // total:
        end = "\r" if sys.stderr.isatty() and done < total else "\n"
        print(f"[{bar:{_BAR_WIDTH}}] {done}/{total}", end=end, file=sys.stderr, flush=True)


def _run(command: Sequence[object], environment: dict[str, str], log: TextIO) -> None:
    """Raises OSError with the first error in the output, all of which goes to `log`."""
    words, lines = [*map(str, command)], []
    with subprocess.Popen(
        words,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            log.write(line)
            lines.append(line)
            if step := re.match(r"\[(\d+)/(\d+)\] (Building|Linking)", line):
                _show_progress(int(step[1]), int(step[2]))
    if process.returncode:
        first = next((at for at, it in enumerate(lines) if re.search(r"(?i)\berror\b", it)), -8)
        raise OSError(f"the build failed:\n{''.join(lines[first:][:8])}All output is in {log.name}")


def _has_tools(path: str) -> bool:
    cmake = shutil.which("cmake", path=path)
    if cmake is None or shutil.which("ninja", path=path) is None:
        return False
    version = subprocess.run([cmake, "--version"], capture_output=True, text=True).stdout
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= _OLDEST_CMAKE


def _environment_with_tools(work: Path, log: TextIO) -> dict[str, str]:
    """If CMake or Ninja is missing, both are fetched, for this build alone."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    environment = os.environ | {"PATH": path, "NINJA_STATUS": "[%f/%t] "}
    if _has_tools(path):
        return environment
    if importlib.util.find_spec("pip"):
        install = [sys.executable, "-m", "pip", "install"]
    elif shutil.which("uv", path=path):
        install = ["uv", "pip", "install", "--python", sys.executable]
    else:
        raise OSError("the build needs CMake 3.24 or later, and Ninja. Install them.")
    print("Fetching CMake and Ninja.", file=sys.stderr)
    _run([*install, "--target", work / "tools", "cmake", "ninja"], environment, log)
    programs = [str(work / "tools" / folder) for folder in ("cmake/data/bin", "bin")]
    return environment | {"PATH": os.pathsep.join([*programs, path])}


def _compile(sources: Path, torch_folder: Path, work: Path, log: TextIO) -> Path:
    """Returns the module, in its folder."""
    environment = _environment_with_tools(work, log)
    # Ninja would start two more than there are cores, and each may take 2 GB.
    environment.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(min(8, os.cpu_count() or 1)))
    settings = [f"-DPython_EXECUTABLE={sys.executable}", f"-DSOFTNPU_TORCH={torch_folder}"]
    tree, prefix = work / "tree", work / "installed"
    _run(["cmake", "-GNinja", "-S", sources, "-B", tree, *settings], environment, log)
    _run(["cmake", "--build", tree], environment, log)
    _run(["cmake", "--install", tree, "--prefix", prefix, "--strip"], environment, log)
    return next(prefix.rglob("_C.*"))


def run(options: argparse.Namespace) -> int:
    """Build the backend, unless there is one, and return the exit status."""
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # or torch would warn that there is none
    import torch

    from softnpu._install import backends

    if not options.force and (found := backends.find()):
        print(f"There is a backend for torch {torch.__version__} already, in {found}")
        return 0
    if not shutil.which((os.environ.get("CXX") or "c++").split()[0]):
        raise OSError("the build needs a C++20 compiler. Install g++, or name one in CXX.")

    print(f"Compiling for torch {torch.__version__}. This takes a few minutes.", file=sys.stderr)
    target = backends.cached_folder()
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="building-", dir=target.parent) as work,
        open(target.parent / "build.log", "w", encoding="utf-8") as log,
    ):
        module = _compile(backends.sources(), Path(torch.__file__).parent, Path(work), log)
        # Only a module that loads goes into the cache.
        trial = f"from softnpu._install import backends; backends.load({str(module.parent)!r})"
        _run([sys.executable, "-c", trial], dict(os.environ), log)
        target.mkdir(exist_ok=True)
        module.replace(target / backends.MODULE)
    print(f"The backend for torch {torch.__version__} is in {target}")
    return 0
