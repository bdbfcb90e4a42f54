"""Writes a report to the file that an option names."""

import json
import os
from pathlib import Path


def _is_stream(file: Path) -> bool:
    """A device, a pipe, or what one of our descriptors is open on, as /dev/stdout is."""
    if not file.exists():
        return False
    ours = [Path(f"/proc/self/fd/{number}") for number in (1, 2)]
    return (
        not file.is_file()
        or file.parent.resolve() == ours[0].parent.resolve()
        or any(it.exists() and file.samefile(it) for it in ours)
    )


def _is_report(file: Path) -> bool:
    try:
        return {"format_version", "findings"}.issubset(json.loads(file.read_bytes()).keys())
    except (AttributeError, ValueError):
        return False


def check_replaceable(file: Path, command: list[str]) -> None:
    """Raise ValueError unless the report may go there. A forgotten name would cost the script."""
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise ValueError(f"cannot write the report to {str(file)!r}")
    if not file.exists() or _is_stream(file):
        return
    is_argument = any(os.path.exists(word) and file.samefile(word) for word in command)
    is_named_so = file.suffix.lower() == ".json" and not is_argument
    is_blank = file.stat().st_size == 0 and file.suffix != ".py"
    if not (is_named_so or is_blank or _is_report(file)):
        raise ValueError(
            f"--json would replace {str(file)!r}, which is no report; name another file"
        )


def write(file: Path, content: str) -> None:
    """Write the file whole or not at all. A stream is appended to."""
    if _is_stream(file):
        with open(file, "a") as stream:
            stream.write(content)
        return
    target = file.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(content)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
