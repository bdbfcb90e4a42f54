"""The report for people."""

import re

from tests.checker.programs import check_source


def test_the_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = check_source(tmp_path, 'for _ in range(3): torch.ones(4, device="npu").double()')
    assert str(report).startswith(
        "program.py:3: warning[float64-cast]: this cast to float64 gives float32 on the chip "
        "(3 times)\n"
        '     3 | for _ in range(3): torch.ones(4, device="npu").double()\n'
        "    fix: compute in float32, or move the tensor to the CPU before the cast\n"
        " source: Ascend/pytorch torch_npu/csrc/aten/common/ToKernelNpu.cpp\n\n"
        "softnpu: 0 errors, 1 warning for the Ascend910B3\n"
        "Peak memory of npu:0: "
    )
    assert re.sub(r"\x1b\[[\d;]*m", "", report.to_text(colour=True)) == str(report)
    assert "\x1b" in report.to_text(colour=True)
