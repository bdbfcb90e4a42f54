"""Chooses the pairs to run: a slice by default, and all with SOFTNPU_TEST_ALL=1."""

import os
import zlib

import pytest

from tests.conformance.exceptions import EXCEPTIONS

SLICE = 1 if os.environ.get("SOFTNPU_TEST_ALL") else 40


def pairs(named_infos, only=None):
    """A test parameter for each dtype that CUDA or the CPU supports."""
    found = []
    for name, info in named_infos:
        dtypes = {*info.supported_dtypes("cuda"), *info.supported_dtypes("cpu")}
        for dtype in sorted(dtypes & set(only or dtypes), key=str):
            short = str(dtype).removeprefix("torch.")
            label = f"{name}-{short}"
            if zlib.crc32(label.encode()) % SLICE == 0:
                marks = [
                    pytest.mark.xfail(reason=reason, strict=False)
                    for names, excepted, reason in EXCEPTIONS
                    if name in names and short in excepted
                ]
                found.append(pytest.param(info, dtype, id=label, marks=marks))
    assert found
    return found
