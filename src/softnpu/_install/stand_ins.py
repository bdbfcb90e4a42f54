"""`softnpu stand-ins`: puts stand-ins for `fla_npu` and `npu-smi` into this environment."""

import argparse
import shlex
import sys
import sysconfig
from pathlib import Path

_MARK = "# Written by `softnpu stand-ins`."
_PACKAGES = Path(__file__).parents[1] / "_stand_ins/packages"


def is_ours(file: Path) -> bool:
    """Whether this command wrote it."""
    return _MARK.encode() in file.read_bytes()


def _files() -> dict[Path, str]:
    # Python reads .pth files in alphabetical order and appends their folders, so ours comes last.
    path_file = Path(sysconfig.get_path("purelib"), "zz-softnpu-stand-ins.pth")
    program = "from softnpu._stand_ins.npu_smi import main; main()"
    return {
        path_file: f"{_MARK}\n{_PACKAGES}\n",
        Path(sysconfig.get_path("scripts"), "npu-smi"): (
            f'#!/bin/sh\n{_MARK}\nexec {shlex.join([sys.executable, "-c", program])} "$@"\n'
        ),
    }


def install() -> None:
    """Write the files, but over none that is another's."""
    for file, text in _files().items():
        if file.exists() and not is_ours(file):
            print(f"Kept {file}, which is not softnpu's.")
            continue
        draft = file.with_name(f".{file.name}.draft")
        draft.write_text(text)
        draft.chmod(0o644 if file.suffix else 0o755)
        draft.replace(file)
        print(f"Wrote {file}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options that `run` takes."""
    parser.add_argument("--remove", action="store_true", help="take them out again")


def run(options: argparse.Namespace) -> int:
    """Install or remove the stand-ins, and return the exit status."""
    if not options.remove:
        install()
        return 0
    for file in _files():
        if file.exists() and is_ours(file):
            file.unlink()
            print(f"Removed {file}")
    return 0
