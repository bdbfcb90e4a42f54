import subprocess
import sys
import threading

import pytest
import torch

from tests.support import run_python

MALFORMED = [
    ("SOFTNPU_DEVICES", "17", "from 0 to 16"),
    ("SOFTNPU_CHIP", "910", "Ascend910B3, Ascend910B4"),
    ("SOFTNPU_MEMORY", "12 parsecs", "such as 128MiB"),
]


def test_device_count_follows_the_environment_until_initialised():
    run_python("""
        import os, torch
        for variables, count in [
            ({}, 2),
            ({"LOCAL_WORLD_SIZE": "1"}, 2),
            ({"LOCAL_WORLD_SIZE": "8"}, 8),
            ({"LOCAL_WORLD_SIZE": "64"}, 16),
            ({"ASCEND_RT_VISIBLE_DEVICES": "1,4,5"}, 3),
            ({"ASCEND_RT_VISIBLE_DEVICES": "3,x,5"}, 1),
            ({"ASCEND_RT_VISIBLE_DEVICES": "2,1"}, 0),
            ({"ASCEND_RT_VISIBLE_DEVICES": ""}, 0),
            ({"SOFTNPU_DEVICES": "5", "LOCAL_WORLD_SIZE": "8"}, 5),
        ]:
            os.environ.update(variables)
            assert torch.npu.device_count() == torch.accelerator.device_count() == count, variables
            assert torch.npu.is_available() == torch.accelerator.is_available() == (count > 0)
            for name in variables:
                del os.environ[name]
        assert not torch.npu.is_initialized()
        calls = []
        torch.npu._lazy_call(lambda: calls.append(1))
        assert not calls
        torch.ones(1).npu()
        assert calls == [1]
        os.environ["SOFTNPU_DEVICES"] = "9"
        assert torch.npu.device_count() == 2
    """)


def test_malformed_variables_are_named():
    run_python(f"""
        import os, pytest, torch
        for name, value, accepted in {MALFORMED}:
            os.environ[name] = value
            with pytest.raises(ValueError, match=f"{{name}} is '{{value}}'.*{{accepted}}"):
                torch.ones(1, device="npu")
            del os.environ[name]
        assert torch.ones(1, device="npu").item() == 1
    """)


def test_another_chip():
    code = """
        import torch
        assert torch.npu.get_device_properties(1).name == "Ascend310P3"
        assert torch.npu.get_soc_version() == 202 and not torch.npu.is_bf16_supported()
        assert torch.npu.config.allow_internal_format
    """
    run_python(code, SOFTNPU_CHIP="Ascend310P3")


def test_fork_rule():
    run_python("""
        import os, torch
        def child_can_use_device():
            if os.fork() == 0:
                try:
                    torch.ones(1).npu()
                except RuntimeError as error:
                    os._exit(1 if "spawn" in str(error) else 2)
                os._exit(0)
            return {0: True, 1: False}[os.waitstatus_to_exitcode(os.wait()[1])]
        torch.npu.device_count(), torch.npu.is_available(), torch.manual_seed(1)
        assert child_can_use_device()
        torch.npu.get_soc_version()
        assert not child_can_use_device()
    """)


def test_current_device_is_per_thread_and_shared_with_accelerator():
    seen = []
    with torch.npu.device("npu:1"):
        assert torch.npu.current_device() == torch.accelerator.current_device_index() == 1
        assert torch.ones(1).npu().device.index == torch.ones(1, device="npu").device.index == 1
        thread = threading.Thread(target=lambda: seen.append(torch.npu.current_device()))
        thread.start()
        thread.join()
    assert (seen, torch.npu.current_device()) == ([0], 0)


@pytest.mark.parametrize(
    "use",
    [
        torch.npu.set_device,
        torch.npu.Stream,
        torch.npu.memory_stats,
        lambda i: torch.ones(1).npu(i),
    ],
)
@pytest.mark.parametrize("index", [2, 100])
def test_missing_device(use, index):
    with pytest.raises(RuntimeError, match=f"Invalid device npu:{index}: the device count is 2"):
        use(index)


def test_info_command():
    output = subprocess.check_output([sys.executable, "-m", "softnpu", "info"], text=True)
    for fact in (torch.__version__, "Ascend910B3", "devices", "iB a device", "baseline"):
        assert fact in output


def test_cann_version():
    from torch_npu.utils.collect_env import get_cann_version

    assert torch.version.cann == get_cann_version() == "9.0.0"
