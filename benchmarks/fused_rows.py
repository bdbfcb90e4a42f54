"""Ascend's fused norms and gated activations against their formulas, forward and backward."""

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks.harness import Case, Group, random_tensor, with_gradients

SHAPES = [(256, 512), (333, 1030), (1024, 1024), (2047, 1538), (1000, 5002), (4096, 4096)]


def eager_rms_norm(x, gamma):
    return [x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gamma]


def fused_rms_norm(x, gamma):
    return torch_npu.npu_rms_norm(x, gamma)[:1]


def eager_add_rms_norm(x1, x2, gamma):
    total = x1 + x2
    return [*eager_rms_norm(total, gamma), total]


def fused_add_rms_norm(x1, x2, gamma):
    return torch_npu.npu_add_rms_norm(x1, x2, gamma)[::2]


def eager_swiglu(x):
    gate, linear = x.chunk(2, -1)
    return [F.silu(gate) * linear]


def fused_swiglu(x):
    return [torch_npu.npu_swiglu(x)]


def eager_geglu(x):
    linear, gate = x.chunk(2, -1)
    return [F.gelu(gate, approximate="tanh") * linear]


def fused_geglu(x):
    return torch_npu.npu_geglu(x)[:1]


def fused_case(eager, fused, shapes):
    def build(device, dtype):
        inputs = [random_tensor(shape, device, dtype, requires_grad=True) for shape in shapes]
        return with_gradients(eager if device == "cpu" else fused, inputs)

    return Case(" x ".join(f"{size:,}" for size in shapes[0]), build)


RMS_NORM = [fused_case(eager_rms_norm, fused_rms_norm, [s, s[1:]]) for s in SHAPES]
ADD_RMS_NORM = [
    fused_case(eager_add_rms_norm, fused_add_rms_norm, [s, s, s[1:]]) for s in SHAPES[1::2]
]
SWIGLU = [fused_case(eager_swiglu, fused_swiglu, [s]) for s in SHAPES]
GEGLU = [fused_case(eager_geglu, fused_geglu, [s]) for s in SHAPES[1::2]]
GROUPS = [
    Group("rms_norm", "npu_rms_norm", RMS_NORM),
    Group("add_rms_norm", "npu_add_rms_norm", ADD_RMS_NORM),
    Group("swiglu", "npu_swiglu", SWIGLU),
    Group("geglu", "npu_geglu", GEGLU),
]
