"""The check of C++ includes, which `make lint` runs, finds each kind of breach."""

import runpy

import pytest

from tests.support import ROOT

violations = runpy.run_path(str(ROOT / ".ci" / "layers.py"))["violations"]


@pytest.mark.parametrize(
    ("file", "line", "says"),
    [
        ("graph/a.cpp", '#include "check/model.h"', "graph/ may not include check/model.h"),
        ("ops/npu/a.cpp", "#include <check/model.h>", "ops/npu/ may not include"),
        ("core/a.h", '#include "core/../runtime/device.h"', "core/ may not include"),
        ("ops/shared/a.h", '#include "ops/npu/norm/norm.h"', "ops/shared/ may not include"),
        ("kernels/a.h", "#include <c10/util/Half.h>", "PyTorch does not belong"),
        ("check/a.cpp", "#include <pybind11/stl.h>", "Python does not belong"),
        ("runtime/a.cpp", "#if TORCH_VERSION_MINOR < 10", "torch's version does not belong"),
        ("kernels/simd/a.cpp", "_mm256_add_ps(a, b);", "an intrinsic does not belong"),
        ("kernels/a.h", "#ifdef __x86_64__", "architecture does not belong"),
        ("core/a.h", '#include "core/a.h"', "include each other: core/a.h"),
        ("extras/a.cpp", "", "its folder is not in MAY_INCLUDE"),
    ],
)
def test_a_breach_is_named(tmp_path, file, line, says):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"// _mm_pause in a comment is none\n{line}\n")
    (found,) = violations(tmp_path)
    assert says in found
