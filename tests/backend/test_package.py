"""Importing and registering."""

import importlib.util
import os
import pickle
from unittest import mock

import pytest
import torch

import torch_npu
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


def test_blocking_the_module_hides_the_device():
    result = run_python("""
        import importlib.util, sys
        sys.modules["torch_npu"] = None
        import torch
        assert not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu") is None
    """)
    assert result.stderr == ""


@pytest.mark.parametrize("autoload", ["0", "1"])
@pytest.mark.parametrize("first", ["sys", "torch", "torch_npu"])
def test_the_backend_loads_once_whatever_came_first(first, autoload):
    code = f"""
        import {first}
        from softnpu._backend import load
        load(), load()
        import torch
        device_module = torch.npu
        assert torch.ones(2).npu().sum().item() == 2
        import torch_npu
        assert torch_npu.npu is torch.npu is device_module
    """
    assert run_python(code, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload).stderr == ""


def test_the_backend_needs_neither_torch_npu_nor_the_checker():
    run_python("""
        import sys
        sys.modules["torch_npu"] = sys.modules["softnpu.checker"] = None
        import softnpu._backend
        assert "torch" not in sys.modules
        softnpu._backend.load()
        import torch, torch.distributed as dist, torch.npu.amp
        with torch.npu.amp.autocast():
            assert (torch.eye(2).npu() @ torch.eye(2).npu()).dtype == torch.float16
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1).npu())
    """)


@pytest.mark.parametrize("name", ["amp", "graphs", "memory", "random", "streams", "utils"])
def test_every_path_leads_to_the_same_submodule(name):
    for package in ("torch.npu", "torch_npu.npu"):
        assert importlib.import_module(f"{package}.{name}") is getattr(torch.npu, name)
        assert importlib.util.find_spec(f"{package}.{name}") is not None


def test_a_mock_reaches_the_device_module_s_own_calls():
    with mock.patch("torch_npu.npu.is_available", return_value=False):
        assert not torch.npu.is_available()
    with mock.patch("torch_npu.npu.memory.memory_stats_as_nested_dict", return_value={"a": 1}):
        assert torch.npu.memory_stats() == {"a": 1}


def test_pickles_name_upstream_s_modules():
    scaler = torch.npu.amp.GradScaler(init_scale=8.0, dynamic=False)
    named = [getattr(torch.npu, name) for name in ("Stream", "NPUGraph", "empty_cache")]
    data = pickle.dumps([scaler, torch.npu.mstx.mark, torch_npu.optim.NpuFusedSGD, *named])
    assert b"softnpu" not in data
    code = f"import pickle; print(pickle.loads({data!r})[0].get_scale())"
    assert run_python(code, TORCH_DEVICE_BACKEND_AUTOLOAD="0").stdout == "8.0\n"


def test_upstream_s_compiler_module_imports_without_inductor():
    run_python("import sys, torch_npu._inductor; assert 'torch._inductor.ir' not in sys.modules")
