"""What the checker reads from the program's source files."""

import ast
import enum
import functools
import inspect
import linecache
import os
import re
import sys
import sysconfig
import tokenize
from pathlib import Path

from softnpu.checker.findings import Line

_FRAMEWORK_PACKAGES = {"torch", "torch_npu", "softnpu"}
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
# Their casts to float64 do no harm, and no user could mend them.
_HOUSEKEEPING = (
    "torch/_tensor_str.py",
    "torch/amp/grad_scaler.py",
    "fsdp/sharded_grad_scaler.py",
    "torch/testing/_comparison.py",
    "torch/jit/_trace.py",
)
_IGNORE = re.compile(r"#\s*softnpu:\s*ignore(?:\s*\[([^]]*)\]|(?!\w|\s*\[))")
_MEMORY_ERRORS = re.compile(r"OutOfMemory|RuntimeError|out of memory", re.IGNORECASE)


class Owner(enum.IntEnum):
    FRAMEWORK = 0  # Python, PyTorch and softnpu
    LIBRARY = 1
    USER = 2
    HOUSEKEEPING = 3  # of the framework; its calls are not judged


@functools.cache
def _framework_folders() -> tuple[Path, ...]:
    import torch

    ours = Path(__file__).parents[2]
    folders = [ours / "softnpu", ours / "torch_npu", Path(torch.__file__).parent]
    folders += [Path(sysconfig.get_path(name)) for name in ("stdlib", "scripts")]
    return tuple(folder.resolve() for folder in folders)


@functools.lru_cache(maxsize=4096)
def owner_of(filename: str) -> Owner:
    if filename == "<string>":  # also generated code, such as a dataclass's
        return Owner.USER if sys.argv[:1] == ["-c"] else Owner.FRAMEWORK
    if filename.startswith("<"):
        typed = filename.startswith(("<stdin>", "<ipython-", "<python-input", "<doctest"))
        return Owner.USER if typed else Owner.FRAMEWORK
    if filename.endswith(_HOUSEKEEPING):
        return Owner.HOUSEKEEPING
    path = Path(filename).resolve()
    for index, part in reversed(list(enumerate(path.parts[:-1]))):
        if part in _PACKAGE_FOLDERS:
            is_framework = path.parts[index + 1] in _FRAMEWORK_PACKAGES
            return Owner.FRAMEWORK if is_framework else Owner.LIBRARY
    # Inductor sets this variable before it writes any code.
    generated = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    folders = _framework_folders() + ((Path(generated).resolve(),) if generated else ())
    return Owner.FRAMEWORK if any(map(path.is_relative_to, folders)) else Owner.USER


def line_at(place: tuple[str, int] | None) -> Line:
    if place is None:
        return Line()
    file, number = place
    code = linecache.getline(file, number).strip()
    return Line(file if file.startswith("<") else os.path.abspath(file), number, code)


@functools.lru_cache(maxsize=256)
def _ignored_by_line(file: str) -> dict[int, set[str]]:
    """A comment holds for all lines of its statement. An empty name stands for every rule."""
    ignored: dict[int, set[str]] = {}
    rules: set[str] = set()
    first = None
    try:
        for token in tokenize.generate_tokens(
            functools.partial(next, iter(linecache.getlines(file)), "")
        ):
            if token.type == tokenize.NEWLINE:
                if rules and first is not None:
                    ignored |= dict.fromkeys(range(first, token.start[0] + 1), rules)
                rules, first = set(), None
            elif token.type == tokenize.COMMENT:
                if first is not None and (match := _IGNORE.search(token.string)):
                    rules |= {name.strip() for name in (match[1] or "").split(",")}
            elif first is None and token.string.strip():
                first = token.start[0]
    except (SyntaxError, tokenize.TokenError):
        pass  # the file was edited while it ran
    return ignored


def silenced_at(line: Line) -> set[str]:
    return _ignored_by_line(line.file).get(line.number, set())


def _expects_memory_error(node: ast.Try | ast.With) -> bool:
    parts = node.handlers if isinstance(node, ast.Try) else node.items
    return any(_MEMORY_ERRORS.search(ast.unparse(part)) for part in parts)


@functools.lru_cache(maxsize=256)
def _guarded_lines(file: str) -> list[range]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return []
    return [
        range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
        for node in ast.walk(tree)
        if isinstance(node, ast.Try | ast.With) and _expects_memory_error(node)
    ]


def catches_out_of_memory() -> bool:
    """Whether the user's own code, on this thread, is ready for an out-of-memory error."""
    frame = inspect.currentframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if owner_of(file) == Owner.USER and any(
            frame.f_lineno in it for it in _guarded_lines(file)
        ):
            return True
        frame = frame.f_back
    return False
