"""How a case is described, checked and timed."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from softnpu import _C

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# The largest error that passes, relative to the norm of the fp32 result.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}

# Does the work once, and returns the tensors to check.
Step = Callable[[], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Case:
    label: str
    build: Callable[[str, torch.dtype], Step]  # from a device and a dtype; seeded by the caller
    operations: float = 0  # floating-point, for the share of peak


@dataclass(frozen=True)
class Group:
    name: str
    title: str
    cases: Sequence[Case]
    mean_target: float
    floor_target: float


def random_tensor(shape, device, dtype, requires_grad=False):
    """Values that every dtype holds exactly, so that all of them solve the same problem."""
    values = torch.randn(shape).bfloat16().half()
    return values.to(device, dtype).requires_grad_(requires_grad)


def with_gradients(function, inputs, parameters=()):
    """A step that runs `function(*inputs)` forward and backward."""
    outputs = function(*inputs)
    grads = [random_tensor(out.shape, out.device, out.dtype) for out in outputs]
    leaves = [*inputs, *parameters]

    def step():
        outputs = function(*inputs)
        return [*outputs, *torch.autograd.grad(outputs, leaves, grads)]

    return step


def build_step(case, device, dtype):
    torch.manual_seed(0)
    return case.build(device, dtype)


def check_results(label, results, expected, dtype):
    for index, (result, reference) in enumerate(zip(results, expected, strict=True)):
        reference = reference.detach().double()
        error = (result.detach().cpu().double() - reference).norm() / reference.norm()
        if not error <= TOLERANCES[dtype]:
            raise AssertionError(f"{label}, {dtype}: result {index} is off by {error:.1e}")


def time_alternately(steps, rounds=7, round_seconds=0.02):
    """The median seconds of each step. They take turns, so that drift touches all alike."""

    def seconds_per_call(step, calls):
        start = time.perf_counter()
        for _ in range(calls):
            step()
        return (time.perf_counter() - start) / calls

    calls = [max(1, int(round_seconds / seconds_per_call(step, 2))) for step in steps]
    samples = [list(map(seconds_per_call, steps, calls)) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def peak_operations_per_second():
    """The best of many short runs of multiply-adds in registers, on all threads."""

    def rate():
        start = time.perf_counter()
        return _C.probe_peak(200_000) / (time.perf_counter() - start)

    return max(rate() for _ in range(1000))
