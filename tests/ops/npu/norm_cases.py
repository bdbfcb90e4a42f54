import math
from functools import partial

import torch

from tests.ops.npu.table import Operator, Typed, floats

# Of the input, and how many of its dimensions are normalised.
SHAPES = [((3, 37), 1), ((2, 3, 5, 7), 2), ((19,), 1), ((41, 131), 1), ((0, 8), 1)]


def fp32(exact):
    return Typed(exact, torch.float32)


def row_mean(x, gamma):
    return x.mean(tuple(range(-gamma.dim(), 0)), keepdim=True)


def samples(like_input, like_gamma, dtype, **last):
    """The last sample has fp32 parameters, and the arguments in `last`."""

    def draw(shape, dims, parameter_dtype):
        inputs = {name: floats(*shape, dtype=dtype) for name in like_input}
        return inputs | {name: floats(*shape[-dims:], dtype=parameter_dtype) for name in like_gamma}

    for shape, dims in SHAPES:
        yield draw(shape, dims, dtype)
    yield draw((5, 70), 1, torch.float32) | last


def gradients_of(function, inputs, grad):
    return torch.func.vjp(function, *inputs)[1](grad)


def rms_norm(x, gamma, epsilon=1e-6):
    rstd = (row_mean(x * x, gamma) + epsilon) ** -0.5
    return x * rstd * gamma, fp32(rstd)


def gemma_rms_norm(x, gamma, epsilon=1e-6):
    return rms_norm(x, 1 + gamma, epsilon)


def rms_norm_backward_samples(dtype):
    for sample in samples(["dy", "self"], ["gamma"], dtype):
        yield sample | {"rstd": rms_norm(sample["self"].float(), sample["gamma"])[1].exact}


def rms_norm_backward(dy, x, gamma, rstd):
    dx, dgamma = gradients_of(lambda *inputs: rms_norm(*inputs)[0], (x, gamma), dy)
    return dx, fp32(dgamma)


def add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    return *rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def add_rms_norm_v2_functional(**arguments):
    y, rstd, total = add_rms_norm(**arguments)
    return rstd, y, total


def add_rms_norm_v2(x1, x2, **others):
    y, rstd, total = add_rms_norm(x1, x2, **others)
    x1.copy_(y)
    x2.copy_(total)
    return rstd


def layer_norm(x, gamma, beta, epsilon):
    mean = row_mean(x, gamma)
    y, rstd = rms_norm(x - mean, gamma, epsilon)
    return y + beta, fp32(mean), rstd


def add_layer_norm(x1, x2, gamma, beta, epsilon=1e-5):
    return *layer_norm(x1 + x2, gamma, beta, epsilon), x1 + x2


def add_layer_norm_backward_samples(dtype):
    for index, sample in enumerate(samples(["x1", "x2", "dy_opt", "dsum_opt"], ["gamma"], dtype)):
        _, mean, rstd, _ = add_layer_norm(sample["x1"].float(), sample["x2"], sample["gamma"], 0)
        absent = {1: {"dy_opt": None}, 2: {"dsum_opt": None}}.get(index, {})
        yield sample | {"mean": mean.exact, "rstd": rstd.exact} | absent


def add_layer_norm_backward(dy_opt, x1, x2, rstd, mean, gamma, dsum_opt):
    grads = tuple(torch.zeros_like(x1) if g is None else g for g in (dy_opt, dsum_opt))
    dx1, dx2, dgamma, dbeta = gradients_of(
        lambda *inputs: add_layer_norm(*inputs)[::3], (x1, x2, gamma, gamma), grads
    )
    return dx1, dx2, fp32(dgamma), fp32(dbeta)


def deep_norm(x, gx, beta, gamma, alpha=0.3, epsilon=1e-6):
    y, mean, rstd = layer_norm(alpha * x + gx, gamma, beta, epsilon)
    return mean, rstd, y


def deep_norm_backward_samples(dtype):
    for sample in samples(["dy", "x", "gx"], ["gamma"], dtype, alpha=1.7):
        alpha = sample.get("alpha", 0.3)
        mean, rstd, _ = deep_norm(sample["x"].float(), sample["gx"], 0, sample["gamma"], alpha)
        yield sample | {"mean": mean.exact, "rstd": rstd.exact}


def deep_norm_backward(dy, x, gx, gamma, mean, rstd, alpha=0.3):
    dx, dgx, dbeta, dgamma = gradients_of(
        lambda *inputs: deep_norm(*inputs, alpha)[2], (x, gx, gamma, gamma), dy
    )
    return dx, dgx, fp32(dbeta), fp32(dgamma)


def layer_norm_eval_samples(dtype):
    for sample in samples(["input"], ["weight", "bias"], dtype, eps=0.1):
        yield sample | {"normalized_shape": list(sample["weight"].shape)}
    yield {"input": floats(4, 9, dtype=dtype), "normalized_shape": [9]}


def layer_norm_eval(input, normalized_shape, weight=None, bias=0, eps=1e-5):
    weight = input.new_ones(normalized_shape) if weight is None else weight
    return layer_norm(input, weight, bias, eps)[0]


def group_samples(count_name, dtype, **last):
    for shape, count, options in [
        ((2, 6, 5, 3), 3, {}),
        ((3, 10), 2, {}),
        ((0, 4, 3), 1, {}),
        ((1, 5, 37), 5, last),
    ]:
        parameters = {name: floats(shape[1], dtype=dtype) for name in ("weight", "bias")}
        yield {"input": floats(*shape, dtype=dtype), count_name: count} | parameters | options


def group_norm_silu_samples(dtype):
    yield from group_samples("group", dtype, eps=0.1)
    x = floats(2, 4, 7, dtype=dtype)
    yield {"input": x, "weight": None, "bias": None, "group": 2}
    yield {"input": x, "weight": torch.randn(4), "bias": torch.randn(4), "group": 2}


def group_norm_swish(input, num_groups, weight, bias, eps=1e-5, swish_scale=1.0):
    groups = input.reshape(len(input), num_groups, math.prod(input.shape[1:]) // num_groups)
    normal, mean, rstd = layer_norm(groups, groups.new_ones(groups.size(2)), 0, eps)
    y = normal.reshape(input.shape).movedim(1, -1)
    y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
    y = y / (1 + torch.exp(-swish_scale * y))
    return y.movedim(-1, 1), mean.exact[..., 0], rstd.exact[..., 0]


def group_norm_silu(group, **others):
    return group_norm_swish(num_groups=group, **others)


def group_norm_swish_grad_samples(dtype):
    for sample in group_samples("num_groups", dtype, swish_scale=1.7):
        _, mean, rstd = group_norm_swish(**sample | {"input": sample["input"].float()})
        grad = torch.randn_like(sample["input"])
        yield sample | {"grad": grad, "mean": mean, "rstd": rstd, "grad_input_mask": [True] * 3}


def group_norm_swish_grad(grad, input, weight, bias, mean, rstd, grad_input_mask, **others):
    def forward(input, weight, bias):
        return group_norm_swish(input, weight=weight, bias=bias, **others)[0]

    return gradients_of(forward, (input, weight, bias), grad)


def cut(name):
    return {name: lambda sample: sample[name][..., 1:]}


BAD_GAMMA = [
    (cut("gamma"), "gamma must have the last dimensions"),
    ({"gamma": lambda sample: sample["gamma"].int()}, "gamma must have dtype"),
]
BAD_SUM = [*BAD_GAMMA, (cut("x2"), "x2 must have shape")]
BAD_BETA = (cut("beta"), "beta must have shape")
BAD_RSTD = (cut("rstd"), "rstd must have one element for each of 3 rows")
BAD_WEIGHT = (cut("weight"), "weight must have shape")
RMS_SAMPLES = partial(samples, ["self"], ["gamma"], epsilon=0.1)
ADD_RMS_SAMPLES = partial(samples, ["x1", "x2"], ["gamma"], epsilon=0.1)
# The sum is rounded before it is normalised.
ADD_RMS = {"result_roundings": 1, "gradient_roundings": 2, "bad": BAD_SUM}

OPERATORS = [
    Operator("npu_rms_norm", RMS_SAMPLES, rms_norm, gradients=["self", "gamma"], bad=BAD_GAMMA),
    Operator(
        "npu_gemma_rms_norm",
        RMS_SAMPLES,
        gemma_rms_norm,
        gradients=["self", "gamma"],
        bad=BAD_GAMMA,
    ),
    Operator(
        "npu_rms_norm_backward",
        rms_norm_backward_samples,
        rms_norm_backward,
        bad=[*BAD_GAMMA, BAD_RSTD, (cut("dy"), "dy must have shape")],
    ),
    Operator(
        "npu_add_rms_norm",
        ADD_RMS_SAMPLES,
        add_rms_norm,
        gradients=["x1", "x2", "gamma"],
        differentiable=[0, 2],
        **ADD_RMS,
    ),
    Operator(
        "npu_add_rms_norm_v2_functional",
        ADD_RMS_SAMPLES,
        add_rms_norm_v2_functional,
        gradients=["x1", "x2", "gamma"],
        differentiable=[1, 2],
        **ADD_RMS,
    ),
    Operator("npu_add_rms_norm_v2", ADD_RMS_SAMPLES, add_rms_norm_v2, **ADD_RMS),
    Operator(
        "npu_add_layer_norm",
        partial(samples, ["x1", "x2"], ["gamma", "beta"], epsilon=0.1),
        add_layer_norm,
        gradients=["x1", "x2", "gamma", "beta"],
        differentiable=[0, 3],
        bad=[*BAD_SUM, BAD_BETA],
        hints={"additional_output": True},
    ),
    Operator(
        "npu_add_layer_norm_backward",
        add_layer_norm_backward_samples,
        add_layer_norm_backward,
        bad=[*BAD_SUM, BAD_RSTD, (cut("dsum_opt"), "dsum_opt must have shape")],
        hints={"mean": torch.zeros(3, 1)},
    ),
    Operator(
        "npu_deep_norm",
        partial(samples, ["x", "gx"], ["beta", "gamma"], alpha=1.7, epsilon=0.1),
        deep_norm,
        gradients=["x", "gx", "beta", "gamma"],
        differentiable=[2],
        bad=[*BAD_GAMMA, BAD_BETA, (cut("gx"), "gx must have shape")],
    ),
    Operator(
        "npu_deep_norm_backward",
        deep_norm_backward_samples,
        deep_norm_backward,
        bad=[*BAD_GAMMA, BAD_RSTD, (cut("dy"), "dy must have shape")],
        hints={"mean": torch.zeros(3, 1)},
    ),
    Operator(
        "npu_layer_norm_eval",
        layer_norm_eval_samples,
        layer_norm_eval,
        gradients=["input", "weight", "bias"],
        bad=[BAD_WEIGHT, ({"normalized_shape": [3]}, "normalized_shape must be the last")],
    ),
    Operator(
        "npu_group_norm_silu",
        group_norm_silu_samples,
        group_norm_silu,
        gradients=["input", "weight", "bias"],
        bad=[BAD_WEIGHT, ({"group": 4}, "group must divide the input's 6 channels")],
    ),
    Operator(
        "npu_group_norm_swish",
        partial(group_samples, "num_groups", eps=0.1, swish_scale=1.7),
        group_norm_swish,
        gradients=["input", "weight", "bias"],
        bad=[BAD_WEIGHT, ({"num_groups": 0}, "num_groups must divide")],
    ),
    Operator(
        "npu_group_norm_swish_grad",
        group_norm_swish_grad_samples,
        group_norm_swish_grad,
        bad=[BAD_WEIGHT, (cut("mean"), "mean must have shape")],
        hints={"grad_input_mask": [True, False, False]},
    ),
]
