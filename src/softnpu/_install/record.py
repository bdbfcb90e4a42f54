"""The record that makes libraries and installers take softnpu for the package `torch-npu`.

It is the file torch_npu.egg-info, beside the installed packages. A wheel may hold only one
.dist-info, hence the older form, which pip also refuses to replace. Installers read the version in
the file. A program that asks by name gets one that follows torch, through `record_hook`.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from softnpu._install.versions import release_of, series_of

_VERSION_LINE = re.compile(r"^Version: .*", re.MULTILINE)
_VERSION = re.compile(r"\d+(\.\d+)+((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z\d.]+)?", re.ASCII)


def _installed(path: list[str]) -> Iterator[metadata.Distribution]:
    context = metadata.DistributionFinder.Context(name="torch-npu", path=path)
    return iter(PathFinder.find_distributions(context))


def _is_ours(found: metadata.Distribution) -> bool:
    return found.requires == ["softnpu"]


def is_huawei_s_installed() -> bool:
    """Whether another package than softnpu has a record as torch-npu."""
    return not all(map(_is_ours, _installed(sys.path)))


def presented_version(torch_version: str) -> str:
    """The version in the record, if it is one for this torch, and otherwise torch's own."""
    for found in filter(_is_ours, _installed(sys.path)):
        if series_of(found.version) == series_of(torch_version):
            return found.version
    return release_of(torch_version)


class _Presented(metadata.Distribution):
    def __init__(self, recorded: metadata.Distribution, version: str) -> None:
        self._recorded, self._presented = recorded, version

    def read_text(self, filename: str) -> str | None:
        text = self._recorded.read_text(filename)
        return text and _VERSION_LINE.sub(f"Version: {self._presented}", text)

    def locate_file(self, path: str) -> Path:  # type: ignore[override]
        return Path(str(self._recorded.locate_file(path)))


def presented(path: list[str]) -> Iterator[metadata.Distribution]:
    """Our records in these folders, with the version that `torch_npu.__version__` gives."""
    for torch in metadata.distributions(name="torch"):
        for found in filter(_is_ours, _installed(path)):
            yield _Presented(found, presented_version(torch.version))
        break


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options that `pin` takes."""
    parser.add_argument("version", help="as the project pins it, such as 2.10.0.post4")


def pin(options: argparse.Namespace) -> int:
    """`softnpu pin`: write a version into the record, so that installers count a pin as met."""
    if not _VERSION.fullmatch(options.version):
        raise ValueError(f"{options.version!r} is not a version, such as 2.10.0.post4")
    found = next(filter(_is_ours, _installed(sys.path)), None)
    if found is None or is_huawei_s_installed():
        raise ValueError(
            "Huawei's torch-npu has taken the place of softnpu's record, or that is lost. "
            "Uninstall softnpu and torch-npu, and install softnpu again."
        )
    file = Path(str(found.locate_file("torch_npu.egg-info")))
    # A new file, since uv links the installed one to its cache, and so to other environments.
    draft = file.with_name(f".{file.stem}.draft")
    draft.write_text(_VERSION_LINE.sub(f"Version: {options.version}", file.read_text()))
    draft.replace(file)
    print(f"pip and uv now take softnpu for torch-npu {options.version}.")
    return 0
