"""`pytest --npu-check`."""

import re
import subprocess
import sys

import pytest

from tests.checker.programs import write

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
