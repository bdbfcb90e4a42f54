"""Chooses the pairs to run: a slice by default, and all with SOFTNPU_TEST_ALL=1."""

import os
import zlib

import pytest
from agreement import DTYPES
from exceptions import EXCEPTIONS

SLICE = 1 if os.environ.get("SOFTNPU_TEST_ALL") else 25


def pairs(named_infos):
    """A test parameter for each dtype that the CPU supports."""
    found = []
    for name, info in named_infos:
        for dtype in DTYPES:
            short = str(dtype).removeprefix("torch.")
            label = f"{name}-{short}"
            if dtype in info.supported_dtypes("cpu") and zlib.crc32(label.encode()) % SLICE == 0:
                marks = [
                    pytest.mark.xfail(reason=reason, strict=False)
                    for names, dtypes, reason in EXCEPTIONS
                    if name in names and short in dtypes
                ]
                found.append(pytest.param(info, dtype, id=label, marks=marks))
    assert found
    return found
