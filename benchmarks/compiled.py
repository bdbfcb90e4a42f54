"""Training steps on npu with the model under torch.compile, beside the same steps without."""

import torch

from benchmarks.harness import DTYPES, build_step, check_results, time_alternately
from benchmarks.models import LlamaLayer, encoder_layer, step_case

LAYERS = {"encoder": encoder_layer, "Llama": LlamaLayer}
SIZES = (8, 128, 256, 4)


def build_steps(name, dtype):
    """The eager step and the compiled one, which agree."""
    torch.compiler.reset()
    cases = [step_case(name, LAYERS[name], *SIZES, compiled=compiled) for compiled in (False, True)]
    eager, compiled = (build_step(case, "npu", dtype) for case in cases)
    check_results(name, compiled(), [result.cpu() for result in eager()], dtype)
    return eager, compiled


def report():
    print(
        "\nTraining step under torch.compile, {} x {} tokens, width {}, {} layers\n".format(*SIZES)
    )
    print("| Case | Eager | Compiled | Ratio |\n|---|---|---|---|")
    for name in LAYERS:
        for label, dtype in DTYPES.items():
            eager, compiled = time_alternately(build_steps(name, dtype), rounds=21)
            times = f"{eager * 1e3:.3g} ms | {compiled * 1e3:.3g} ms"
            print(f"| {name}, {label} | {times} | {eager / compiled:.2f}x |", flush=True)
