"""The CANN release that softnpu presents. None is installed."""

import re

CANN_VERSION = "9.0.0"
_CANN_MODULES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL", "DRIVER")


def get_cann_version(module: str = "CANN") -> str:
    """The version of a part of CANN, or "" for a name that is no part of it."""
    return CANN_VERSION if module in _CANN_MODULES else ""


def _release_order(version: str) -> tuple[int, int, bool, int]:
    match = re.match(r"(\d+)\.(\d+)\.(RC|T)?(\d+)", version)
    if match is None:
        raise ValueError(f"Expected a CANN version such as 8.3.RC1 or 9.0.0, but got '{version}'")
    major, minor, prerelease, patch = match.groups()
    return int(major), int(minor), prerelease is None, int(patch)


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    return _release_order(get_cann_version(module)) >= _release_order(version)
