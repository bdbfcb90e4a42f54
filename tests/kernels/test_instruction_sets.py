import os
import subprocess
import sys

import pytest

from softnpu import _C
from tests.support import ROOT, run_python


@pytest.mark.parametrize("isa", [isa for isa in _C.supported_isas() if isa != _C.active_isa()])
def test_kernels_pass_on(isa):
    chosen = run_python("import torch, softnpu._C as C; print(C.active_isa())", SOFTNPU_ISA=isa)
    assert chosen.stdout.strip() == isa
    command = [sys.executable, "-m", "pytest", "-x", "-m", "kernels", ROOT / "tests"]
    result = subprocess.run(
        command, env=os.environ | {"SOFTNPU_ISA": isa}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]


def test_unknown_instruction_set_is_named():
    result = run_python("import torch; torch.ones(1).npu()", check=False, SOFTNPU_ISA="mmx")
    assert "ValueError: SOFTNPU_ISA is 'mmx', but this processor accepts: baseline" in result.stderr
