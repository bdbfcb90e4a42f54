"""`pytest --npu-check`, and upstream's two variables."""

import re
import subprocess
import sys

import pytest

import softnpu
from tests.checker.programs import write
from tests.support import run_python

TESTS = """
    import pytest

    @pytest.fixture
    def too_many_axes():
        return torch.ones([2] * 9, device="npu")

    def test_clean():
        torch.ones(2, device="npu")

    @pytest.mark.parametrize("turn", range(3))
    def test_faulty(turn):
        torch.ones([2] * 9, device="npu")

    def test_faulty_fixture(too_many_axes):
        pass

    def test_skips_too_late():
        torch.ones([2] * 9, device="npu")
        pytest.skip()

    @pytest.mark.xfail(strict=True)
    def test_known():
        torch.ones([2] * 9, device="npu")

    def test_warns():
        torch.ones(2, device="npu").double()
    """


def run_pytest(folder, *options):
    write(folder, TESTS, name="test_model.py")
    command = [sys.executable, "-m", "pytest", "-q", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("workers", [0, 1])
def test_pytest_fails_the_tests_that_cause_errors(tmp_path, workers):
    result = run_pytest(tmp_path, "--npu-check", f"--numprocesses={workers}")
    assert re.search("4 failed, 2 passed, 1 xfailed,.* 1 error", result.stdout), result.stdout
    assert "FAILED test_model.py::test_faulty[2]" in result.stdout
    assert "test_model.py:15: error[rank]" in result.stdout
    assert "warning[float64-cast]" in result.stdout
    assert "Peak memory of npu:0" in result.stdout


def test_pytest_checks_nothing_unless_asked(tmp_path):
    assert "6 passed, 1 skipped" in run_pytest(tmp_path).stdout
    assert "need --npu-check" in run_pytest(tmp_path, "--npu-chip=A3").stderr


def test_the_sanitizer_raises_at_a_race_and_prints_a_missing_record_stream():
    result = run_python(
        """
        import pytest, torch
        from torch.cuda._sanitizer import CUDASanitizerErrors

        side, x = torch.npu.Stream(), torch.ones(8).npu()
        with torch.npu.stream(side):
            x.add_(1)
        for _ in range(3):
            with pytest.raises(CUDASanitizerErrors, match="detected 1 errors"):
                x.mul_(5)
        torch.npu.synchronize()
        assert x.tolist() == [2] * 8
        with torch.npu.stream(side):
            torch.fmax(x.double(), x), x.sum()
        del x
        """,
        TORCH_NPU_SANITIZER="1",
    )
    assert result.stderr.count("error[stream-race]: aten::mul_") == 3
    assert result.stderr.count("missing record_stream") == 1


def test_a_disabled_fallback_raises_before_anything_is_written():
    run_python(
        """
        import pytest, torch

        x = torch.full((3, 2), 5.0, device="npu", requires_grad=True)
        refused = lambda name: pytest.raises(
            RuntimeError, match=f"{name}.*TORCH_NPU_FALLBACK_CPU_DISABLE=1"
        )
        for _ in range(3):
            with refused("aten::lgamma_"):
                x.detach().lgamma_()
        with refused("aten::_embedding_bag_backward"):
            torch.nn.functional.embedding_bag(torch.tensor([[0, 2]]).npu(), x).sum().backward()
        assert torch.maximum(x, x).sum().item() == 30
        torch.fmax(x.cpu(), x.cpu())
        torch.nn.GRU(2, 2).npu()(x)[0].sum().backward()
        """,
        TORCH_NPU_FALLBACK_CPU_DISABLE="1",
    )


def test_a_child_may_choose_another_chip():
    program = "import torch; torch.ones(2, dtype=torch.bfloat16, device='npu')"
    with softnpu.check("A3", raises=False) as report:
        run_python(program, SOFTNPU_CHIP="Ascend310P3")
    assert [it.summary for it in report.errors] == ["aten::ones: the Ascend310P3 has no bfloat16"]


def test_a_malformed_switch_is_named():
    result = run_python("import torch_npu", check=False, TORCH_NPU_FALLBACK_CPU_DISABLE="yes")
    assert "TORCH_NPU_FALLBACK_CPU_DISABLE must be 0 or 1, but is 'yes'" in result.stderr
