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

import torch_npu

pytestmark = pytest.mark.kernels
each_seed = pytest.mark.parametrize("seed", range(40))
GUARD = 70
PROPERTIES = []


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.choice(FLOATS)
        self.saves_rounded = False  # the backward pass starts from a rounded result
        self.buffers = []

    def size(self, largest):
        """Mostly small, and often beside a multiple of a vector."""
        if self.random() < 0.3:
            return min(largest, 8 * self.randint(1, max(largest // 8, 1)) + self.randint(-1, 1))
        return round(largest ** self.random())

    def on_device(self, values):
        """The values, as a view of a larger buffer."""
        order, strides, extent = list(range(values.dim())), [0] * values.dim(), 1
        if self.random() < 0.5:
            self.shuffle(order)
            extent = self.choice([1, 1, 2, 3])
        for dim in reversed(order):
            strides[dim] = extent
            extent = extent * values.shape[dim] + self.choice([0, 0, 0, 1, 5])
        geometry = values.shape, strides, GUARD + self.randint(0, 9)
        filler = math.nan if values.is_floating_point() else 99
        buffer = torch.full((extent + 3 * GUARD,), filler, dtype=values.dtype)
        buffer.as_strided(*geometry).copy_(values)
        self.buffers.append((buffer.npu(), buffer))
        return self.buffers[-1][0].as_strided(*geometry)

    def check_guards(self):
        for used, original in self.buffers:
            torch.testing.assert_close(used.cpu(), original, rtol=0, atol=0, equal_nan=True)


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


def fused_or_formula(fused, formula):
    return lambda *operands: (fused if operands[0].is_npu else formula)(*operands)


@kernel_property
def gated_unit(draw):
    fused, activate = draw.choice(
        [(torch_npu.npu_swiglu, F.silu), (torch_npu.npu_gelu_mul, F.gelu)]
    )
    width = draw.size(300)
    function = fused_or_formula(fused, lambda x: activate(x[..., :width]) * x[..., width:])
    return function, [[draw.size(20), draw.size(5), 2 * width]]


@kernel_property
def fused_rms_norm(draw):
    width = [4 + draw.size(300)]
    function = fused_or_formula(
        lambda x, gamma: torch_npu.npu_rms_norm(x, gamma)[0],
        lambda x, gamma: F.rms_norm(x, width, gamma, 1e-6),
    )
    return function, [[draw.size(40), *width], width]


@kernel_property
def rotary(draw):
    mode, pairs = draw.choice(["half", "interleave"]), draw.size(70)
    shape = [draw.size(3), draw.size(20), draw.size(5), 2 * pairs]
    table = [*(draw.choice([1, size]) for size in shape[:-1]), shape[-1]]

    def formula(x, cos, sin):
        dim = -2 if mode == "half" else -1
        first, second = x.unflatten(-1, (2, -1) if mode == "half" else (-1, 2)).unbind(dim)
        return x * cos + torch.stack([-second, first], dim).flatten(-2) * sin

    fused = functools.partial(torch_npu.npu_rotary_mul, rotary_mode=mode)
    return fused_or_formula(fused, formula), [shape, table, table]


@kernel_property
def grouped_product(draw):
    counts = [draw.size(70) - 1 for _ in range(draw.size(5))] + [1]
    depth, cols = draw.size(500), draw.size(150)

    def fused(x, weight):
        groups = {"group_list": torch.tensor(counts).npu(), "group_list_type": 1, "group_type": 0}
        return torch_npu.npu_grouped_matmul([x], [weight], split_item=2, **groups)[0]

    def formula(x, weight):
        return torch.cat([rows @ own for rows, own in zip(x.split(counts), weight, strict=True)])

    return fused_or_formula(fused, formula), [[sum(counts), depth], [len(counts), depth, cols]]


@kernel_property
def unpermutation(draw):
    tokens, choices, width = draw.size(40), draw.size(5), draw.size(200)
    places = torch.tensor(draw.sample(range(tokens * choices), tokens * choices))
    function = fused_or_formula(
        lambda rows, probs: torch_npu.npu_moe_token_unpermute(rows, places.int().npu(), probs),
        lambda rows, probs: (rows[places].view(tokens, choices, -1) * probs[..., None]).sum(1),
    )
    return function, [[tokens * choices, width], [tokens, choices]]


@kernel_property
def cross_entropy(draw):
    draw.saves_rounded = True
    count, classes = draw.size(40), 1 + draw.size(300)
    target = torch.tensor([draw.randrange(classes) for _ in range(count)])
    function = fused_or_formula(
        lambda x: torch_npu.npu_cross_entropy_loss(x, target.npu(), reduction="none")[0],
        lambda x: F.cross_entropy(x, target, reduction="none"),
    )
    return function, [[count, classes]]


@each_seed
def test_int8_product(seed):
    draw = Draw(seed)
    m, k, n = draw.size(70), draw.size(900), draw.size(200)
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(m, k), (k, n)])
    product = torch_npu.npu_quant_matmul(
        draw.on_device(a), draw.on_device(b), torch.ones(1).npu(), output_dtype=torch.int32
    )
    assert torch.equal(product.cpu(), a.int() @ b.int())
    draw.check_guards()


@each_seed
def test_paged_decoding(seed):
    draw = Draw(seed)
    key_heads, group, width, block = draw.size(4), draw.size(9), draw.size(140), draw.size(70)
    lengths = [draw.size(4 * block) for _ in range(draw.size(3))]
    table = torch.randperm(4 * len(lengths)).view(-1, 4).int()
    query = torch.randn(len(lengths), key_heads * group, width).to(draw.dtype)
    caches = torch.randn(2, table.numel(), block, key_heads, width).to(draw.dtype)
    out = torch.empty_like(query, device="npu")
    torch_npu._npu_paged_attention(
        *map(draw.on_device, (query, *caches)),
        *(key_heads, key_heads * group, width**-0.5, table.npu(), torch.tensor(lengths), out),
    )
    for i, length in enumerate(lengths):
        own = caches[:, table[i]].flatten(1, 2)[:, :length].transpose(1, 2).double()
        exact = F.scaled_dot_product_attention(query[i, :, None].double(), *own, enable_gqa=True)
        assert_rounded_once(out[i], exact[:, 0], draw.dtype)
    draw.check_guards()


@each_seed
def test_adam_update(seed):
    draw = Draw(seed)
    values = torch.rand(4, draw.size(9), draw.size(300)).to(draw.dtype)
    grad, *state = map(draw.on_device, values)
    torch_npu.npu_apply_adam_w(1, 1, 0.1, 0.5, 0.5, 0.75, 0.01, grad, None, None, None, out=state)
    g, weight, mean, square = values.double()
    mean, square = (mean + g) / 2, 0.75 * square + 0.25 * g * g
    weight = 0.95 * weight - 0.1 * (mean / 0.5) / ((square / 0.25).sqrt() + 0.01)
    for actual, exact, original in zip(state, (weight, mean, square), values[1:], strict=True):
        assert_rounded_once(actual, exact, draw.dtype, terms=[values.double()])
        actual.copy_(original)
    draw.check_guards()


@each_seed
@pytest.mark.parametrize("describe", PROPERTIES)
def test_property(describe, seed):
    draw = Draw(seed)
    function, shapes = describe(draw)

    def operand(shape):
        values = (torch.randn(shape) / 4).to(draw.dtype)
        return draw.on_device(values).requires_grad_(), values.double().requires_grad_()

    operands, exact = zip(*map(operand, shapes), strict=True)
    result, expected = function(*operands), function(*exact)
    grad, exact_grad = operand(expected.shape)
    grads = torch.autograd.grad(result, operands, grad, materialize_grads=True)
    exact_grads = torch.autograd.grad(expected, exact, exact_grad, materialize_grads=True)
    assert_rounded_once(result, expected, draw.dtype)
    error = 1e-5 + 2 * torch.finfo(draw.dtype).eps * draw.saves_rounded
    for actual, reference in zip(grads, exact_grads, strict=True):
        assert_rounded_once(actual, reference, draw.dtype, error)
    draw.check_guards()
