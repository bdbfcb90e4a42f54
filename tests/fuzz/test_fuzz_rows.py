"""Norms, softmax, the loss, and the other kernels that work along rows."""

import functools

import torch
import torch.nn.functional as F

import torch_npu
from tests.fuzz.draws import fuzzed
from tests.ops.npu.gated_cases import geglu, gelu_mul, swiglu
from tests.ops.npu.rotary_cases import rotary_mul
from tests.support import assert_rounded_once


def shape_of(draw):
    return draw.sizes(600, 5, 8300, volume=60_000)


@fuzzed
def test_norms(draw):
    shape = shape_of(draw)
    own = shape[-draw.choice([1, 1, 2]) :]
    eps = draw.choice([1e-5, 1e-2])
    # A mean that is large beside the spread costs a careless kernel its digits.
    x = (torch.randn(shape) + draw.choice([0, 0, 30, 3000])).to(draw.dtype)
    kind = draw.choice(["layer", "layer", "rms", "fused rms"])
    count = 1 if kind == "fused rms" else draw.integer(0, 2 if kind == "layer" else 1)
    dtype = draw.choice([None, torch.float32])
    parameters = [draw.floats(*own, dtype=dtype) for _ in range(count)]
    norm = F.layer_norm if kind == "layer" else F.rms_norm

    def formula(x, *parameters):
        return norm(x, own, *parameters, eps=eps)

    def fused(x, gamma):
        return torch_npu.npu_rms_norm(x, gamma, eps)[0]

    rows = x.double().flatten(-len(own))
    spread = rows.var(-1, correction=0) if kind == "layer" else rows.square().mean(-1)
    largest_scale = (spread.min() + eps).rsqrt()
    draw.compare(
        fused if kind == "fused rms" else formula,
        x,
        *parameters,
        formula=formula,
        saves_rounded=kind == "layer",
        terms=[1.0, largest_scale],
    )


@fuzzed
def test_norm_of_a_sum(draw):
    shape = shape_of(draw)
    x, residual, gamma = draw.floats(*shape), draw.floats(*shape), draw.floats(shape[-1])
    result, _, total = torch_npu.npu_add_rms_norm(*map(draw.on_device, (x, residual, gamma)))
    assert_rounded_once(total, x.double() + residual.double(), draw.dtype)
    exact = F.rms_norm(total.cpu().double(), shape[-1:], gamma.double(), 1e-6)
    assert_rounded_once(result, exact, draw.dtype)


@fuzzed
def test_softmax(draw):
    x = draw.floats(*shape_of(draw))
    function = draw.choice([torch.softmax, torch.log_softmax])
    if function is torch.softmax and draw.flag():
        x[..., 1:].masked_fill_(torch.rand(x[..., 1:].shape) < 0.5, -torch.inf)
    # The rounding of a logarithm is magnified by its size, and a gradient sums over the row.
    terms = [1.0 if function is torch.softmax else 3 * x.size(-1) ** 0.25]
    draw.compare(lambda x: function(x, -1), x, saves_rounded=True, terms=terms)


@fuzzed
def test_cross_entropy(draw):
    count, classes = draw.sizes(300, 8300, volume=60_000)
    target = torch.randint(classes, (count,))
    target[1::3] = ignored = draw.choice([-100, classes])
    weight = torch.rand(classes) + 0.1 if draw.flag() else None
    options = {"reduction": draw.choice(["none", "mean", "sum"]), "ignore_index": ignored}
    options["label_smoothing"] = draw.choice([0, 0.2])

    def fused(x):
        own = None if weight is None else draw.on_device(weight)
        return torch_npu.npu_cross_entropy_loss(x, draw.on_device(target), own, **options)[0]

    def formula(x):
        return F.cross_entropy(
            x, target, None if weight is None else weight.double(), **options
        ).view(-1)

    draw.compare(
        fused, draw.floats(count, classes), formula=formula, saves_rounded=True, terms=[1.0]
    )


@fuzzed
def test_gated_units(draw):
    shape, dim = shape_of(draw), draw.choice([-1, -1, 0, 1])
    fused, formula, options = draw.choice(
        [
            (torch_npu.npu_swiglu, swiglu, {"dim": dim}),
            (torch_npu.npu_gelu_mul, gelu_mul, {"approximate": draw.choice(["none", "tanh"])}),
            (
                lambda x, **options: torch_npu.npu_geglu(x, **options)[0],
                lambda x, **options: geglu(x, **options)[0],
                {"dim": dim, "approximate": draw.integer(0, 1), "activate_left": draw.flag()},
            ),
        ]
    )
    shape[options.get("dim", -1)] *= 2
    x = draw.floats(*shape, scale=draw.choice([1, 4]))
    fused, formula = (functools.partial(it, **options) for it in (fused, formula))
    draw.compare(fused, x, formula=formula, terms=[1.0])


@fuzzed
def test_rotary(draw):
    *grid, pairs = draw.sizes(3, 300, 9, 70, volume=30_000)
    shape, mode = [*grid, 2 * pairs], draw.choice(["half", "interleave"])
    dtype = draw.choice([None, torch.float32])

    def table():
        return draw.floats(*(draw.choice([1, size]) for size in grid), 2 * pairs, dtype=dtype)

    fused, formula = (
        functools.partial(it, rotary_mode=mode) for it in (torch_npu.npu_rotary_mul, rotary_mul)
    )
    draw.compare(fused, draw.floats(*shape), table(), table(), formula=formula, terms=[1.0])


@fuzzed
def test_linear_upsampling(draw):
    # A power of two between the widths keeps the positions exact in fp32.
    factor, align = draw.choice([0.125, 0.25, 0.5, 1, 2, 8]), draw.flag()
    batch, channels, steps = draw.sizes(3, 40, 300, volume=4000)
    width, size = 8 * steps + align, int(8 * steps * factor) + align
    options = {"size": size} if align or draw.flag() else {"scale_factor": factor}
    function = functools.partial(F.interpolate, mode="linear", align_corners=align, **options)
    draw.compare(function, draw.floats(batch, channels, width), terms=[1.0])
