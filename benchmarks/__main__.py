import argparse
import statistics

import torch

from benchmarks import elementwise, harness, recurrent, scaling
from softnpu import _C

GROUPS = {group.name: group for group in [*recurrent.GROUPS, *elementwise.GROUPS]}
REPORTS = {"scaling": scaling.report}


def run_case(case, peak):
    """Print the case's row, and return its speed-up in each dtype."""
    reference = harness.build_step(case, "cpu", torch.float32)
    steps = [harness.build_step(case, "npu", dtype) for dtype in harness.DTYPES.values()]
    expected = reference()
    for step, dtype in zip(steps, harness.DTYPES.values(), strict=True):
        harness.check_results(case.label, step(), expected, dtype)
    del expected

    cpu, *npu = harness.time_alternately([reference, *steps])
    cells = [f"{cpu / seconds:.2f}x" for seconds in npu]
    shares = " / ".join(f"{case.operations / seconds / peak:.0%}" for seconds in npu)
    row = [case.label, f"{cpu * 1e3:.3g} ms", *cells, shares if case.operations else ""]
    print(f"| {' | '.join(row)} |", flush=True)
    return [cpu / seconds for seconds in npu]


def run_group(group, peak):
    """Print the group's table, and return its row of the summary."""
    print(f"\n{group.title}\n\n| Case | cpu fp32 | {' | '.join(harness.DTYPES)} | Share of peak |")
    print("|---" * 6 + "|")
    by_dtype = list(zip(*(run_case(case, peak) for case in group.cases), strict=True))
    means = [statistics.geometric_mean(ratios) for ratios in by_dtype]
    met = min(means) >= group.mean_target and min(map(min, by_dtype)) >= group.floor_target
    cells = [
        f"{mean:.2f}x ({min(ratios):.2f}x)" for mean, ratios in zip(means, by_dtype, strict=True)
    ]
    target = f"{group.mean_target}x ({group.floor_target}x), {'met' if met else 'MISSED'}"
    return f"| {group.title} | {' | '.join(cells)} | {target} |"


def main():
    names = [*GROUPS, *REPORTS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)}; all by default")
    chosen = parser.parse_args().names or names
    if unknown := set(chosen) - set(names):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")

    peak = harness.peak_operations_per_second()
    print(f"{_C.active_isa()}, {torch.get_num_threads()} threads, peak {peak / 1e9:.0f} GFLOP/s")
    print("Each ratio is the time on the CPU in float32 over the time on npu in the dtype named.")
    summary = [run_group(GROUPS[name], peak) for name in chosen if name in GROUPS]
    for name in chosen:
        if name in REPORTS:
            REPORTS[name]()
    if summary:
        print(f"\nGeometric mean (worst case)\n\n| Work | {' | '.join(harness.DTYPES)} | Target |")
        print("|---" * 5 + "|", *summary, sep="\n")


if __name__ == "__main__":
    main()
