"""Operators that would run on the host."""

import pytest
import torch

import softnpu
from tests.checker.programs import assert_only_the_faulty_one_is_found as assert_found

PROGRAMS = {
    "fmax twice": """
          x = torch.ones(4, device="npu")
        - torch.fmax(x, x)  # here
        - torch.fmax(x, x)
        + torch.maximum(x, x), torch.fmax(x.cpu(), x.cpu())
        """,
    "inside a composite": """
          x = torch.eye(3, device="npu")
        - torch.linalg.inv(x)  # here
        + torch.inverse(x)
        """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_the_faulty_program_is_found(tmp_path, name):
    assert_found(tmp_path, "host-fallback", PROGRAMS[name])


def test_another_library_s_operator_falls_back_only_without_a_device_kernel():
    with torch.library._scoped_library("checked", "DEF") as library:
        for name, key in [("on_host", "CPU"), ("on_device", "PrivateUse1")]:
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, lambda x: x + 1, key)
        with softnpu.check(raises=False) as report:
            torch.ops.checked.on_host(torch.ops.checked.on_device(torch.ones(2, device="npu")))
    assert [(it.rule, it.operator) for it in report.findings] == [
        ("host-fallback", "checked::on_host")
    ]
