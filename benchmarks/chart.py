"""Draws the summary."""

import statistics

from benchmarks.harness import DTYPES


def draw(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 0.5 * len(results) + 1), layout="constrained")
    for slot, (name, dtype) in enumerate(DTYPES.items()):
        means = [statistics.geometric_mean(by_dtype[dtype]) for _, by_dtype in results]
        places = [row + (slot - 1) * 0.28 for row in range(len(results))]
        axes.bar_label(axes.barh(places, means, 0.28, label=name), fmt="%.1f", padding=2, size=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [group.title for group, _ in results])
    axes.set_xlabel("Speed of npu over the CPU in float32 (geometric mean)")
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})
