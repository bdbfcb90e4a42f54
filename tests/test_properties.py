"""Random shapes, strides, offsets and dtypes for each kernel of ours.

Every operand lies inside a larger buffer of NaN. A stray read spoils the result, and a stray write
shows in the buffer. Fresh results get their guard from `make sanitize`.
"""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, assert_rounded_once

pytestmark = pytest.mark.kernels
GUARD = 70
PROPERTIES = []


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.choice(FLOATS)
        self.saves_rounded = False  # the backward pass starts from a rounded result

    def size(self, largest):
        """Mostly small, and often beside a multiple of a vector."""
        if self.random() < 0.3:
            return min(largest, 8 * self.randint(1, max(largest // 8, 1)) + self.randint(-1, 1))
        return round(largest ** self.random())

    def embed(self, values):
        """A buffer of NaN, and the geometry of a view of it that holds the values."""
        order, strides, extent = list(range(values.dim())), [0] * values.dim(), 1
        if self.random() < 0.5:
            self.shuffle(order)
            extent = self.choice([1, 1, 2, 3])
        for dim in reversed(order):
            strides[dim] = extent
            extent = extent * values.shape[dim] + self.choice([0, 0, 0, 1, 5])
        geometry = values.shape, strides, GUARD + self.randint(0, 9)
        buffer = torch.full((extent + 3 * GUARD,), math.nan, dtype=values.dtype)
        buffer.as_strided(*geometry).copy_(values)
        return buffer, geometry


def kernel_property(function):
    """Register a function from a Draw to an operation and the shapes of its operands."""
    PROPERTIES.append(function)
    return function


@kernel_property
def activation(draw):
    function = draw.choice([F.hardsigmoid, F.leaky_relu, F.relu, F.silu, F.gelu])
    return function, [[draw.size(70) for _ in range(draw.randint(0, 3))]]


@kernel_property
def upsampling(draw):
    # A power of two between the widths keeps the positions exact in fp32.
    factor, width = draw.choice([0.25, 0.5, 1, 2, 8]), 4 * draw.size(300)
    shape = [draw.size(5), draw.size(20), width]
    return lambda x: F.interpolate(x, scale_factor=factor, mode="linear"), [shape]


@kernel_property
def recurrent_layer(draw):
    name, gates = draw.choice([("rnn_tanh", 1), ("gru", 3), ("lstm", 4)])
    steps, batch, inputs, hidden = draw.size(5), draw.size(20), draw.size(70), draw.size(140)
    directions = draw.randint(1, 2)

    def layer(x, h, c, *weights):
        state = (h, c) if name == "lstm" else h
        return getattr(torch, name)(x, state, weights, True, 1, 0, True, directions == 2, False)[0]

    weights = [
        [gates * hidden, inputs],
        [gates * hidden, hidden],
        [gates * hidden],
        [gates * hidden],
    ]
    return layer, [
        [steps, batch, inputs],
        *[[directions, batch, hidden]] * 2,
        *weights * directions,
    ]


@kernel_property
def arithmetic(draw):
    shape = [draw.size(70) for _ in range(draw.randint(0, 3))]
    return draw.choice([torch.add, torch.sub, torch.mul]), [shape, shape]


@kernel_property
def product(draw):
    m, k, n = draw.size(150), draw.size(500), draw.size(150)
    batch = draw.choice([[], [draw.size(4)]])
    return torch.baddbmm if batch else torch.addmm, [[*batch, m, n], [*batch, m, k], [*batch, k, n]]


@kernel_property
def attention(draw):
    draw.saves_rounded = True
    batch, key_heads, group, causal = draw.size(3), draw.size(3), draw.size(3), draw.random() < 0.5
    queries, keys, width, value_width = (
        draw.size(300),
        8 + draw.size(300),
        draw.size(80),
        4 + draw.size(80),
    )
    shapes = [
        [key_heads * group, 1 + queries, width],
        [key_heads, keys, width],
        [key_heads, keys, value_width],
    ]
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=causal, enable_gqa=True)
    return attend, [[batch, *shape] for shape in shapes]


@kernel_property
def rows(draw):
    draw.saves_rounded = True
    width = [4 + draw.size(300)]
    shape = [draw.size(40), draw.size(5), *width]
    return draw.choice(
        [
            (lambda x, *parameters: F.layer_norm(x, width, *parameters), [shape, width, width]),
            (lambda x, weight: F.rms_norm(x, width, weight, 1e-5), [shape, width]),
            (lambda x: x.softmax(-1), [shape]),
            (lambda x: x.log_softmax(-1), [shape]),
        ]
    )


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("describe", PROPERTIES)
def test_property(describe, seed):
    draw = Draw(seed)
    function, shapes = describe(draw)
    buffers = []

    def operand(shape):
        values = (torch.randn(shape) / 4).to(draw.dtype)
        buffer, geometry = draw.embed(values)
        buffers.append((buffer.npu(), buffer))
        return buffers[-1][0].as_strided(
            *geometry
        ).requires_grad_(), values.double().requires_grad_()

    operands, exact = zip(*map(operand, shapes), strict=True)
    result, expected = function(*operands), function(*exact)
    grad, exact_grad = operand(expected.shape)
    grads = torch.autograd.grad(result, operands, grad, materialize_grads=True)
    exact_grads = torch.autograd.grad(expected, exact, exact_grad, materialize_grads=True)
    assert_rounded_once(result, expected, draw.dtype)
    error = 1e-5 + 2 * torch.finfo(draw.dtype).eps * draw.saves_rounded
    for actual, reference in zip(grads, exact_grads, strict=True):
        assert_rounded_once(actual, reference, draw.dtype, error)
    for used, original in buffers:
        torch.testing.assert_close(used.cpu(), original, rtol=0, atol=0, equal_nan=True)
