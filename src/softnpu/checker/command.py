"""`softnpu check`: runs a program in a process of its own, and reports on it."""

import argparse
import contextlib
import importlib.machinery
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from softnpu.checker.journal import Journal
from softnpu.checker.report import Report
from softnpu.checker.settings import read_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "softnpu check [options] (script.py | -m module | command) [argument ...]"
    add = parser.add_argument
    add("--chip", metavar="NAME", help="A2 (the default), A3, 310P, or a name such as Ascend910B4")
    add("--memory", metavar="SIZE", help="each device's, such as 32GiB; by default the chip's")
    add("--json", metavar="FILE", type=Path, help="also write the report there")
    add("--notes", action="store_true", help="show notes, which are otherwise only counted")
    add("--ignore", metavar="RULE", action="append", default=[], help="silence a rule; repeatable")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _has_module(name: str) -> bool:
    """Without importing the packages on the way, which would run the program's code here."""
    top, *rest = name.split(".")
    if not top:
        return False
    spec = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(
        top
    )
    for part in rest:
        folders = list(spec.submodule_search_locations or []) if spec else []
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
    return spec is not None


def _runs_by_itself(name: str) -> bool:
    if name.endswith(".py") or not (os.path.isfile(name) and os.access(name, os.X_OK)):
        return False
    with open(name, "rb") as file:
        first_line = file.readline(256)
    return first_line.startswith((b"#!", b"\x7fELF")) and b"python" not in first_line


def _command_line(options: argparse.Namespace) -> list[str]:
    if options.module is not None:
        # argparse ends a remainder at "--", and hands the rest to the next.
        words = [*options.module, *options.program]
        if not words or not _has_module(words[0]):
            raise ValueError(f"no module named {words[0]!r}" if words else "-m needs a module")
        return [sys.executable, "-m", *words]
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise ValueError("name a script, or a module after -m")
    if _runs_by_itself(words[0]):
        return [os.path.abspath(words[0]), *words[1:]]
    if os.path.isfile(words[0]) or os.path.isfile(os.path.join(words[0], "__main__.py")):
        return [sys.executable, "--", *words]
    beside_python = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if words[0].endswith(".py") or not (found := shutil.which(words[0], path=beside_python)):
        raise ValueError(f"no script named {words[0]!r}")
    return [found, *words[1:]]


def _check_writable(file: Path) -> None:
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise ValueError(f"cannot write the report to {str(file)!r}")


def _write(file: Path, content: str) -> None:
    """Whole or not at all, unless the file is a device or a pipe."""
    if file.exists() and not file.is_file():
        file.write_text(content)
        return
    target = file.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(content)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _run(command: list[str], environment: dict[str, str]) -> int:
    """Returns the status as a shell would. A report is due even after an interrupt."""
    with subprocess.Popen(command, env=environment, close_fds=False) as program:
        handlers = {
            # A terminal sends this one to the program as well.
            signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: program.terminate()),
        }
        status = program.wait()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def run(options: argparse.Namespace) -> int:
    """Raises ValueError for bad options, before the program starts."""
    command = _command_line(options)
    if options.json:
        _check_writable(options.json)
    folders = [Path(command[2]).absolute().parent] if command[1:2] == ["--"] else []
    settings = read_settings(options.chip, options.memory, options.notes, options.ignore, folders)
    from softnpu.checker.session import VARIABLE, variable_for

    report = Report(settings)
    with contextlib.closing(Journal()) as journal:
        status = _run(
            command, os.environ | {VARIABLE: variable_for(settings.machine, journal.path)}
        )
        report._read(journal.new_entries())
    print(file=sys.stderr)
    report._show()
    if options.json:
        _write(options.json, json.dumps(report.to_json(), indent=2) + "\n")
    return status or int(bool(report.errors))
