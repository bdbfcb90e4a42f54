"""torch_npu.contrib.transfer_to_npu. Its part in torch.distributed is tested with hccl."""

from pathlib import Path

from tests.support import run_python


def test_a_cuda_script_runs_on_the_device():
    script = Path(__file__).with_name("cuda_script.py")
    run_python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')")


def test_the_environment_can_ask_for_it():
    code = "import torch; print(torch.ones(1, device='cuda').device)"
    assert run_python(code, TORCH_TRANSFER_TO_NPU="1").stdout == "npu:0\n"
