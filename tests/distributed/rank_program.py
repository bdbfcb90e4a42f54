"""Runs every check on one rank, under torchrun, and stops at the first that fails."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.distributed import (
    collective_checks,
    contract_checks,
    operator_checks,
    sharding_checks,
    training_checks,
)

CHECKS = {
    name.removeprefix("check_"): check
    for module in (
        collective_checks,
        contract_checks,
        operator_checks,
        sharding_checks,
        training_checks,
    )
    for name, check in vars(module).items()
    if name.startswith("check_")
}

if __name__ == "__main__":
    device = torch.device("npu", int(os.environ["LOCAL_RANK"]))
    torch.npu.set_device(device)
    dist.init_process_group(device_id=device, timeout=timedelta(seconds=60))
    for name, check in CHECKS.items():
        check(device.index)
        os.write(1, f"passed {name}\n".encode())
    dist.destroy_process_group()
