"""Casts to float64, which give float32 on the chip."""

import pytest

from tests.checker.programs import assert_only_the_faulty_one_is_found as assert_found

PROGRAMS = {
    "a cast, but not a factory or a transfer": """
          x = torch.ones(4, device="npu")
        - x.double()  # here
        + x.cpu().double().npu().double(), x.to("npu", torch.float64), x.sum(dtype=torch.float64)
        """,
    "what follows from a cast is float32": """
        - x = torch.ones(4, device="npu").to(torch.float64)  # here
        + x = torch.ones(4, device="npu")
          x[1:].cos().repeat_interleave(2)
        """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_the_faulty_program_is_found(tmp_path, name):
    assert_found(tmp_path, "float64-cast", PROGRAMS[name])
