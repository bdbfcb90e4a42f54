"""`softnpu.check()`."""

import os

import pytest
import torch

import softnpu
from tests.checker.programs import rules


def test_the_context_manager_raises_for_errors_and_prints_warnings(capsys):
    x = torch.ones([2] * 9).npu()
    with pytest.raises(softnpu.CheckError, match=r"error\[rank\]") as raised, softnpu.check():
        x.sin()
    assert rules(raised.value.report) == ["rank"]
    with softnpu.check(ignore=["rank"]):
        x.sin().view(-1).double()
    assert "warning[float64-cast]" in capsys.readouterr().err
    x.sin()  # unchecked again
    assert "SOFTNPU_CHECK" not in os.environ


def test_the_block_s_own_exception_wins(capsys):
    with pytest.raises(KeyError), softnpu.check() as report:
        raise KeyError(torch.ones([2] * 9, device="npu").dim())
    assert rules(report) == ["rank"]
    assert "error[rank]" in capsys.readouterr().err


def test_an_inner_check_keeps_its_findings():
    x = torch.ones(4, device="npu")
    with softnpu.check("A3", raises=False) as outer:
        with softnpu.check(raises=False) as inner:
            x.double()
        torch.fmax(x, x)
    assert (rules(inner), inner.chip) == (["float64-cast"], outer.chip)
    assert rules(outer) == ["host-fallback"]


def test_a_finding_answers_to_both_names_of_its_fields():
    with softnpu.check(memory=1, raises=False) as report:
        torch.ones(1, device="npu")
    (finding,) = report.errors
    assert (finding.mend, finding.gravity) == (finding.fix, finding.magnitude)
    assert finding.fix and finding.magnitude > 0
