"""Reads versions of torch and torch_npu."""

import re


def release_of(version: str) -> str:
    """2.10.0 for 2.10.0+cpu, 2.10.0.post4 or 2.10.0rc1."""
    return re.split(r"\.?[^\d.]", version)[0]


def series_of(version: str) -> tuple[int, ...]:
    """(2, 10) for any of those."""
    return tuple(map(int, release_of(version).split(".")[:2]))
