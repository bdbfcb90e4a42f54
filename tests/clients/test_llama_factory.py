"""LLaMA-Factory's own trainer, installed with its NPU requirements beside torch 2.10."""

import json
import os
import subprocess

import pytest

from tests.clients.jobs import HERE
from tools import torches, wheels

PINNED = "2.10.0.post4"


@pytest.fixture(scope="module")
def programs():
    """The folder of programs of an environment that was set up as docs/installing.md says."""
    torch = torches.named("2.10")
    packages = [
        f"pytorch-cpu={torch.release}",
        f"python={torch.python}",
        "torchvision=0.25.0",
        "torchaudio=2.10.0",
    ]
    python = torches.conda_python(torches.BUILD / "llama-factory", *packages)
    wheel = wheels.build_wheel([torch], torch.python, torches.BUILD / "wheels")
    pip = [python, "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, "--force-reinstall", "--no-deps", wheel], check=True)
    subprocess.run([python.parent / "softnpu", "pin", PINNED], check=True)
    subprocess.run([*pip, f"--group={torches.ROOT}/pyproject.toml:llama-factory"], check=True)
    return python.parent


def output_of(*command, **environment):
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=1200
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def losses(programs, folder, name, *, prefix=(), environment, **settings):
    settings |= {
        "model_name_or_path": str(folder / "model"),
        "dataset_dir": str(folder),
        "output_dir": str(folder / name),
        "dataset": "counting",
        "template": "empty",
        "stage": "sft",
        "do_train": True,
        "per_device_train_batch_size": 4,
        "max_steps": 12,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "report_to": "none",
    }
    (file := folder / f"{name}.yaml").write_text(json.dumps(settings))
    environment |= {"HF_HOME": str(folder / "cache")}
    output_of(*prefix, programs / "llamafactory-cli", "train", file, **environment)
    history = json.loads((folder / name / "trainer_state.json").read_text())["log_history"]
    return [step["loss"] for step in history if "loss" in step]


def test_its_pin_is_met_by_softnpu(programs):
    values = "torch.__version__, torch_npu.__version__, torch.npu.device_count()"
    code = f"import torch, torch_npu; print({values})"
    assert output_of(programs / "python", "-c", code).split() == ["2.10.0", PINNED, "2"]


def test_fine_tuning_follows_the_cpu(programs, tmp_path):
    output_of(programs / "python", HERE / "llama_factory_inputs.py", tmp_path)
    (tmp_path / "sitecustomize.py").write_text('import sys; sys.modules["torch_npu"] = None')
    hidden = {"PYTHONPATH": str(tmp_path)}
    expected = losses(programs, tmp_path, "cpu", environment=hidden, finetuning_type="full")

    report = tmp_path / "report.json"
    actual = losses(
        programs,
        tmp_path,
        "npu",
        prefix=[programs / "softnpu", "check", "--json", report],
        environment={"SOFTNPU_DEVICES": "1"},
        finetuning_type="full",
        flash_attn="sdpa",
    )
    assert actual[-1] < 0.8 * actual[0]
    assert actual == pytest.approx(expected, rel=1e-3)
    assert json.loads(report.read_text())["peak_memory_bytes"] > 1e6
