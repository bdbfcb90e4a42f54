"""Tells the user's own code from libraries and from the framework."""

import functools
import os
import sys
import sysconfig
from pathlib import Path

from softnpu._C import Owner

_OUR_PACKAGES = ("softnpu", "torch_npu")
_FRAMEWORK_PACKAGES = {"torch", *_OUR_PACKAGES}
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
# Their casts to float64 do no harm, and no user could fix them.
_EXEMPT = (
    "torch/_tensor_str.py",
    "torch/amp/grad_scaler.py",
    "fsdp/sharded_grad_scaler.py",
    "torch/testing/_comparison.py",
    "torch/jit/_trace.py",
)


@functools.cache
def _framework_folders() -> tuple[Path, ...]:
    import torch

    folders = [Path(__file__).parents[2] / package for package in _OUR_PACKAGES]
    folders.append(Path(torch.__file__).parent)
    folders += [Path(sysconfig.get_path(name)) for name in ("stdlib", "scripts")]
    return tuple(folder.resolve() for folder in folders)


@functools.lru_cache(maxsize=4096)
def owner_of(filename: str) -> Owner:
    """Classify a stack frame by its file. Findings are reported at the user's lines."""
    if filename == "<string>":  # also generated code, such as a dataclass's
        return Owner.USER if sys.argv[:1] == ["-c"] else Owner.FRAMEWORK
    if filename.startswith("<"):
        typed = filename.startswith(("<stdin>", "<ipython-", "<python-input", "<doctest"))
        return Owner.USER if typed else Owner.FRAMEWORK
    if filename.endswith(_EXEMPT):
        return Owner.EXEMPT
    path = Path(filename).resolve()
    for index, part in reversed(list(enumerate(path.parts[:-1]))):
        if part in _PACKAGE_FOLDERS:
            is_framework = path.parts[index + 1] in _FRAMEWORK_PACKAGES
            return Owner.FRAMEWORK if is_framework else Owner.LIBRARY
    # Inductor sets this variable before it writes any code.
    generated = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    folders = _framework_folders() + ((Path(generated).resolve(),) if generated else ())
    return Owner.FRAMEWORK if any(map(path.is_relative_to, folders)) else Owner.USER
