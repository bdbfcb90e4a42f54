"""A timm ResNet under autocast, from a script that never imports the plugin."""

import os

import pytest
import torch

from tests.clients.jobs import APART, relative_error, run_example
from tests.clients.observe import assert_ran


def train(device, dtype):
    """Each step's loss."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(APART)]))
    arguments = f"--device={device}", f"--dtype={dtype}"
    lines, seen = run_example("timm_resnet.py", *arguments, PYTHONPATH=path)
    if device == "npu":
        assert_ran(seen)
    else:
        assert seen["allocations"] == 0
    assert all(line.endswith(f"in torch.{dtype}") for line in lines)
    return torch.tensor([float(line.split()[3]) for line in lines])


@pytest.fixture(scope="module")
def exact():
    return train("cpu", "float32")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_loss_tracks_the_cpu(exact, dtype):
    losses = train("npu", dtype)
    assert relative_error(losses[0], exact[0]) < torch.finfo(getattr(torch, dtype)).eps
    # Training amplifies rounding, so the measure is how far the CPU's own autocast strays.
    assert relative_error(losses, exact) < 2 * relative_error(train("cpu", dtype), exact)
    assert losses[-1] < losses[0] / 10
