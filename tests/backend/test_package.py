"""Importing and registering."""

import os

import pytest

from tests.support import run_python


@pytest.mark.parametrize("first", ["torch", "torch_npu", "softnpu", "torch_npu.testing.testcase"])
def test_any_import_order_gives_the_device(first):
    result = run_python(f"""
        import {first}
        import sys, torch
        assert not torch.npu.is_initialized() and "torch._dynamo" not in sys.modules
        assert torch.ones(2).npu().sum().item() == 2
    """)
    assert result.stderr == ""


def test_explicit_import_without_autoload():
    code = "import torch; assert not hasattr(torch, 'npu'); import torch_npu; torch.ones(1).npu()"
    run_python(code, TORCH_DEVICE_BACKEND_AUTOLOAD="0")


def test_huawei_s_package_gets_one_message_and_torch_still_imports(tmp_path):
    record = tmp_path / "torch_npu-2.13.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: torch-npu\nVersion: 2.13.0\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    warned = run_python("import torch; print(torch.ones(1).item())", PYTHONPATH=path)
    failed = run_python("import torch_npu", check=False, PYTHONPATH=path)
    assert warned.stdout == "1.0\n"
    assert failed.returncode == 1
    for result in (warned, failed):
        assert result.stderr.count("Huawei's torch-npu is installed beside softnpu") == 1


def test_another_torch_gets_one_message():
    result = run_python(
        """
        import torch
        torch.__version__ = "2.14.0"
        torch._import_device_backends()
        assert not hasattr(torch, "npu")
        """,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )
    assert result.stderr.count("built for torch 2.13.0, but torch 2.14.0 is installed") == 1


def test_the_distribution_is_found_before_anything_is_imported():
    run_python("""
        from importlib.metadata import version
        found = {version("torch_npu"), version("torch-npu")}
        import torch_npu
        assert found == {torch_npu.__version__}
    """)


def test_blocking_the_module_hides_the_device():
    result = run_python("""
        import importlib.util, sys
        sys.modules["torch_npu"] = None
        import torch
        assert not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu") is None
    """)
    assert result.stderr == ""
