import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz.draws import CASES, SEED


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_random_programs_agree_with_gloo(tmp_path, ranks):
    program = Path(__file__).with_name("collective_programs.py")
    result = subprocess.run(
        [sys.executable, *map(str, [program, tmp_path / "store", ranks, SEED, CASES // 2])],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert result.stdout.count("agrees") == ranks, result.stderr
