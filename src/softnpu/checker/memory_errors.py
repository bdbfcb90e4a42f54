"""Tells from the program's source whether it expects to run out of memory."""

import ast
import functools
import inspect
import linecache
import re

from softnpu._C import Owner
from softnpu.checker.program import owner_of

_MEMORY_ERRORS = re.compile(r"OutOfMemory|RuntimeError|out of memory", re.IGNORECASE)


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
