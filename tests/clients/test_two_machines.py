"""Two ranks under torchrun, each in a network namespace of its own, joined by a veth pair."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from tests.clients import two_machines_program as program

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # exist only inside the namespaces
PATIENCE = 120


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True, text=True)


@pytest.fixture
def machines():
    if shutil.which("ip") is None:
        pytest.skip("network namespaces need the ip command, from iproute2")
    names = [f"softnpu-{os.getpid()}-{rank}" for rank in range(2)]
    try:
        try:
            for name in names:
                ip(f"netns add {name}")
            ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces here: {error.stderr.strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/30 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.fixture
def launch(machines, tmp_path):
    """A function that starts torchrun on both machines."""
    launchers = []

    def start(steps):
        for rank, machine in enumerate(machines):
            command = [
                "ip",
                "netns",
                "exec",
                machine,
                sys.executable,
                "-m",
                "torch.distributed.run",
            ]
            command += ["--nnodes=2", f"--node-rank={rank}", f"--master-addr={ADDRESSES[0]}"]
            command += [program.__file__, str(steps), str(tmp_path)]
            environment = os.environ | {"HCCL_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
            with (tmp_path / f"{rank}.log").open("w") as log:
                launchers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        return launchers

    yield start
    for launcher in launchers:
        launcher.terminate()  # torchrun ends its worker
    for launcher in launchers:
        launcher.wait(PATIENCE)


def await_worker(pid_file):
    deadline = time.monotonic() + PATIENCE
    while not (pid_file.exists() and pid_file.read_text()):
        assert time.monotonic() < deadline, pid_file.with_suffix(".log").read_text()
        time.sleep(0.1)
    return int(pid_file.read_text())


def test_two_machines_match_one_cpu_process(launch, tmp_path):
    reference = program.network()
    program.train(reference, 20, "cpu")
    for rank, launcher in enumerate(launch(20)):
        assert launcher.wait(PATIENCE) == 0, (tmp_path / f"{rank}.log").read_text()
        for name, value in torch.load(tmp_path / f"{rank}.pt").items():
            assert value.device.type == "npu"
            torch.testing.assert_close(value.cpu(), reference.state_dict()[name])


@pytest.mark.parametrize("cable", ["up", "down"])
def test_the_survivor_gets_an_error(launch, machines, tmp_path, cable):
    """With the cable down, as when a machine loses power, only the timeout can tell."""
    survivor, _ = launch(10**9)
    await_worker(tmp_path / "0.pid")
    victim = await_worker(tmp_path / "1.pid")
    ip(f"-n {machines[1]} link set cable {cable}")
    os.kill(victim, signal.SIGKILL)
    assert survivor.wait(PATIENCE) != 0
    log = (tmp_path / "0.log").read_text()
    assert "hccl: a rank has failed or is late" in log
    assert cable == "up" or "Timed out" in log
