"""Evidence that a job ran on the device. `python observe.py SCRIPT ARGS...` watches a script."""

import contextlib
import json
import runpy
import sys
from collections import Counter

import torch

ATTENTION = {"npu_fusion_attention"}


def allocations():
    stats = (torch.npu.memory_stats(index) for index in range(torch.npu.device_count()))
    return sum(device["allocation.all.allocated"] for device in stats)


@contextlib.contextmanager
def observe():
    """Yields a dict, which at the end counts the device's allocations and fused operators.

    It uses the profiler, since a dispatch mode would send some operators down another path.
    """
    seen = {}
    before = allocations()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield seen
    names = (event.name() for event in profile.profiler.kineto_results.events())
    seen["fused"] = Counter(name[len("npu::") :] for name in names if name.startswith("npu::"))
    seen["allocations"] = allocations() - before


def assert_ran(seen, operators=frozenset()):
    # More than moving a tiny model to the device accounts for.
    assert seen["allocations"] > 100, seen
    assert set(operators) <= set(seen["fused"]), seen


if __name__ == "__main__":
    sys.argv.pop(0)
    with observe() as seen:
        runpy.run_path(sys.argv[0], run_name="__main__")
    print(json.dumps(seen))
