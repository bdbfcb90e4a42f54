"""Recurrent layers that return their gates."""

import torch

from tests.ops.npu.table import Operator, floats, int32

ONE_LAYER = {
    "has_biases": True,
    "num_layers": 1,
    "dropout": 0.0,
    "train": True,
    "bidirectional": False,
    "batch_first": False,
}
REFUSED = {"num_layers": 2, "bidirectional": True, "batch_first": True}
HINTS = {"has_biases": False, "dropout": 0.5, "train": False}
# Steps, batch, inputs, hidden units, and the leading dimensions of a state.
SIZES = [(2, 3, 5, 7, (1,)), (5, 1, 19, 3, ()), (1, 0, 2, 3, (1,))]


def tensors(dtype, **shapes):
    return {name: floats(*shape, dtype=dtype) / 2 for name, shape in shapes.items()}


def stacked(steps):
    return tuple(torch.stack(parts) for parts in zip(*steps, strict=True))


def gru(input, hx, weight_input, weight_hidden, bias_input, bias_hidden, **_):
    h, steps = hx.flatten(0, -2), []
    for x in input:
        xr, xz, xn = (x @ weight_input + bias_input).chunk(3, 1)
        hr, hz, hn = (h @ weight_hidden + bias_hidden).chunk(3, 1)
        r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
        n = (xn + r * hn).tanh()
        h = (1 - z) * n + z * h
        steps.append((h, h, z, r, n, hn))
    return stacked(steps)


def gru_samples(dtype):
    for steps, batch, inputs, units, lead in SIZES:
        yield {**ONE_LAYER, "seq_length": int32([steps])} | tensors(
            dtype,
            input=(steps, batch, inputs),
            hx=(*lead, batch, units),
            weight_input=(inputs, 3 * units),
            weight_hidden=(units, 3 * units),
            bias_input=(3 * units,),
            bias_hidden=(3 * units,),
        )


def lstm(input, weight, bias, h, c, direction=False, **_):
    h, c, steps = h.flatten(0, -2), c.flatten(0, -2), []
    for x in input.flip(0) if direction else input:
        i, f, j, o = (torch.cat([x, h], 1) @ weight + bias).chunk(4, 1)
        i, f, j, o = i.sigmoid(), f.sigmoid(), j.tanh(), o.sigmoid()
        c = f * c + i * j
        h = o * c.tanh()
        steps.append((h, h, c, i, j, f, o, c.tanh()))
    return stacked(steps[::-1] if direction else steps)


def lstm_samples(dtype):
    for steps, batch, inputs, units, lead in SIZES:
        modes = {"seq_mask": int32([]), "flag_seq": False, "direction": not lead}
        yield {**ONE_LAYER, **modes} | tensors(
            dtype,
            input=(steps, batch, inputs),
            weight=(inputs + units, 4 * units),
            bias=(4 * units,),
            h=(*lead, batch, units),
            c=(*lead, batch, units),
        )


def lstm_cell(input, w_ih, w_hh, h, c, b_ih=0, b_hh=0):
    y, h, c, *gates = lstm(input[None], torch.cat([w_ih, w_hh]), b_ih + b_hh, h, c)
    return y, h[0], c[0], *gates


def lstm_cell_samples(dtype):
    for (_, batch, inputs, units, _), biases in zip(
        SIZES, [("b_ih", "b_hh"), (), ("b_hh",)], strict=True
    ):
        yield tensors(
            dtype,
            input=(batch, inputs),
            w_ih=(inputs, 4 * units),
            w_hh=(units, 4 * units),
            h=(batch, units),
            c=(batch, units),
            **dict.fromkeys(biases, (4 * units,)),
        )


OPERATORS = [
    Operator(
        "npu_gru",
        gru_samples,
        gru,
        gradients=["input", "hx", "weight_input", "weight_hidden", "bias_input", "bias_hidden"],
        differentiable=(0, 1),
        bad=[
            ({"weight_input": lambda s: s["weight_input"].T}, "weight_input must have shape"),
            ({"hx": torch.ones(2, 3, 7)}, "hx must have shape"),
            ({"input": torch.ones(0, 3, 5)}, "input must have a step"),
        ],
        refused=REFUSED,
        hints=HINTS | {"seq_length": int32([1])},
    ),
    Operator(
        "npu_lstm",
        lstm_samples,
        lstm,
        gradients=["input", "weight", "bias", "h", "c"],
        differentiable=(0, 1, 2),
        bad=[
            ({"weight": torch.ones(5, 28)}, "weight must have shape"),
            ({"c": torch.ones(1, 3, 6)}, "c must have shape"),
        ],
        refused=REFUSED | {"flag_seq": True},
        hints=HINTS | {"seq_mask": int32([1])},
    ),
    Operator(
        "npu_lstm_cell",
        lstm_cell_samples,
        lstm_cell,
        gradients=["input", "w_ih", "w_hh", "h", "c", "b_ih", "b_hh"],
        differentiable=(0, 1, 2),
        bad=[
            ({"w_hh": lambda s: s["w_hh"].T}, "w_hh must have shape"),
            ({"b_hh": torch.ones(7)}, "b_hh must have shape"),
        ],
    ),
]
