"""Ranks under a real launcher move the weights as one CPU process does with all the data."""

import socket

import pytest
import torch

from tests.clients import data_parallel
from tests.clients.jobs import assert_each_close, language_model, run
from tests.clients.observe import ATTENTION, assert_ran


@pytest.fixture(scope="module")
def expected():
    model = language_model("cpu")
    data_parallel.train(model, data_parallel.batches("cpu"))
    return data_parallel.changes(model.state_dict())


def torchrun(ranks, *arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    run(*launcher, "--local-addr=127.0.0.1", data_parallel.__file__, *arguments)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def check(folder, method, ranks, expected, tolerance):
    for rank in range(ranks):
        result = torch.load(folder / f"{method}-{rank}.pt")
        assert_ran(result["seen"], ATTENTION)
        assert result["backend"] == "hccl"
        assert result["devices"] == {f"npu:{rank}"}
        assert_each_close(result["changes"], expected, tolerance)


@pytest.mark.parametrize("ranks", [2, 4])
def test_ddp_and_fsdp2(tmp_path, expected, ranks):
    torchrun(ranks, tmp_path, "ddp", "fsdp2")
    check(tmp_path, "ddp", ranks, expected, 1e-3)
    check(tmp_path, "fsdp2", ranks, expected, 1e-3)


def test_accelerate_launch_with_fp16_and_a_scaler(tmp_path, expected):
    launcher = ["-m", "accelerate.commands.launch", "--num_processes=2", "--mixed_precision=fp16"]
    port = f"--main_process_port={free_port()}"
    run(*launcher, port, data_parallel.__file__, tmp_path, "accelerate")
    check(tmp_path, "accelerate", 2, expected, 0.01)


def test_deepspeed_zero2(tmp_path, expected, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    torchrun(2, tmp_path, "zero2")
    check(tmp_path, "zero2", 2, expected, 1e-3)
