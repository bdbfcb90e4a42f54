"""What the checker costs: the time of a training step, and memory over many steps."""

import os
import statistics
from pathlib import Path

import torch

import softnpu
from benchmarks.harness import DTYPES, build_step, calls_in, seconds_per_call
from benchmarks.models import STEPS, encoder_layer, step_case

# So small that the step is nearly all dispatch, which is where the checker works.
TINY = step_case("encoder", encoder_layer, 2, 8, 64, 2)
MANY_STEPS = 10_000


def time_off_and_on(step, rounds=15):
    calls = calls_in(step, 0.05)
    off, on = [], []
    for _ in range(rounds):
        off.append(seconds_per_call(step, calls))
        with softnpu.check():
            step()  # the facts are looked up once for each kind of call
            on.append(seconds_per_call(step, calls))
    return statistics.median(off), statistics.median(on)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def report():
    print("\nTraining step with the checker on, over the time with it off\n")
    print(f"| Case | Off, fp32 | {' | '.join(DTYPES)} |\n|---|---|---|---|---|")
    for case in [TINY, *STEPS]:
        times = [time_off_and_on(build_step(case, "npu", dtype)) for dtype in DTYPES.values()]
        ratios = " | ".join(f"{on / off:.2f}x" for off, on in times)
        print(f"| {case.label} | {times[0][0] * 1e3:.3g} ms | {ratios} |", flush=True)

    step = build_step(TINY, "npu", torch.float32)
    sizes = []
    with softnpu.check():
        for steps in (100, MANY_STEPS):
            seconds_per_call(step, steps)
            sizes.append(resident_bytes())
    growth = (sizes[1] - sizes[0]) >> 10
    print(f"\nResident memory changes by {growth:+} KiB over {MANY_STEPS:,} checked steps.")
