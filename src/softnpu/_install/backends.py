"""Finds the compiled module that suits the torch in use: in the wheel, or in the user's cache."""

import hashlib
import importlib.machinery
import os
import re
import sys
from importlib import metadata
from pathlib import Path

import torch

MODULE = "_C" + importlib.machinery.EXTENSION_SUFFIXES[0]
_PACKAGE = Path(__file__).parents[1]


def _pybind11_of_torch() -> str:
    """Builds of one release differ in this. 2, 3 (for 3.0) and 3.1 share no types."""
    holder = type(torch._C._get_schema.__self__).__name__  # type: ignore[attr-defined]
    if holder == "PyCapsule":
        return "2"
    # PyPI's builds bring the headers that they were made with. conda-forge's have 3.0.
    header = Path(torch.__file__).resolve().parent / "include/pybind11/detail/common.h"
    text = header.read_text("utf-8") if header.is_file() and header.resolve() == header else ""
    minor = re.search(r"define PYBIND11_VERSION_MINOR ([1-9]\d*)", text)
    return f"3.{minor[1]}" if minor else "3"


def name() -> str:
    """The backend's folder, as cmake/ names it too. A pre-release of torch has its own."""
    public = torch.__version__.partition("+")[0]
    series = re.sub(r"^(\d+\.\d+)\.\d+(\.post\d+)?$", r"\1", public)
    return f"torch-{series}-pybind{_pybind11_of_torch()}"


def sources() -> Path:
    """The folder of CMakeLists.txt: a copy in the wheel, or else the repository."""
    return _PACKAGE / "_sources" if (_PACKAGE / "_sources").is_dir() else _PACKAGE.parents[1]


def cache() -> Path:
    """The folder that `softnpu build` writes to."""
    if chosen := os.environ.get("SOFTNPU_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "softnpu")


def cached_folder() -> Path:
    """Where the backend for this torch lies, once it is built from the present sources."""
    root = sources()
    digest = hashlib.sha256()
    for file in sorted(
        [root / "CMakeLists.txt", *root.glob("cmake/*.cmake"), *root.glob("csrc/**/*.*")]
    ):
        digest.update(file.read_bytes())
    return cache() / name() / digest.hexdigest()[:16]


def find() -> Path | None:
    """The folder of the backend for this torch and Python. The user's own build comes first."""
    backend = name()
    # An editable install keeps compiled files apart from the source.
    installed = [str(it.locate_file("softnpu")) for it in metadata.distributions(name="softnpu")]
    folders = [Path(package, "_compiled", backend) for package in (str(_PACKAGE), *installed[:1])]
    if os.path.isdir(cache() / backend):  # which spares most imports the reading of the sources
        folders.insert(0, cached_folder())
    return next((folder for folder in folders if os.path.isfile(folder / MODULE)), None)


def load(folder: Path | str) -> None:
    """Import the backend in this folder, as `softnpu._C`."""
    sys.modules["softnpu"].__path__.insert(0, str(folder))
    importlib.import_module("softnpu._C")
