"""Recurrent layers and cells, forward and backward."""

from torch import nn

from benchmarks.harness import Case, Group, random_tensor, with_gradients

GATES = {nn.GRU: 3, nn.LSTM: 4}
# steps, batch, input size, hidden size, layers, bidirectional
SHAPES = [
    (3, 2, 4, 3, 1, False),
    (100, 1, 128, 128, 1, False),
    (50, 1, 300, 401, 1, False),
    (37, 7, 45, 67, 2, False),
    (64, 16, 128, 128, 2, True),
    (35, 20, 200, 200, 2, False),
    (29, 33, 257, 301, 1, True),
    (32, 64, 512, 512, 1, False),
]
# batch, input size, hidden size
CELL_SHAPES = [
    (32, 64, 32),
    (114, 34, 64),
    (36, 128, 17),
    (1, 256, 256),
    (19, 201, 333),
    (64, 512, 512),
]


def describe(steps, batch, inputs, hidden, layers, bidirectional):
    stack = f", {layers} layers" * (layers > 1) + ", both ways" * bidirectional
    return f"{steps} steps, batch {batch}, {inputs} to {hidden}{stack}"


def layer_case(kind, steps, batch, inputs, hidden, layers, bidirectional):
    def build(device, dtype):
        module = kind(inputs, hidden, layers, bidirectional=bidirectional).to(device, dtype)
        sequence = random_tensor((steps, batch, inputs), device, dtype, requires_grad=True)
        return with_gradients(lambda x: module(x)[:1], [sequence], module.parameters())

    directions = 1 + bidirectional
    widths = inputs + hidden + (layers - 1) * (directions + 1) * hidden
    operations = 6 * steps * batch * directions * GATES[kind] * hidden * widths
    return Case(describe(steps, batch, inputs, hidden, layers, bidirectional), build, operations)


def cell_case(batch, inputs, hidden):
    def build(device, dtype):
        cell = nn.LSTMCell(inputs, hidden).to(device, dtype)
        operands = [
            random_tensor((batch, size), device, dtype, requires_grad=True)
            for size in (inputs, hidden, hidden)
        ]
        return with_gradients(lambda x, h, c: cell(x, (h, c)), operands, cell.parameters())

    operations = 6 * batch * 4 * hidden * (inputs + hidden)
    return Case(f"batch {batch}, {inputs} to {hidden}", build, operations)


GROUPS = [
    Group("gru", "GRU", [layer_case(nn.GRU, *shape) for shape in SHAPES]),
    Group("lstm", "LSTM", [layer_case(nn.LSTM, *shape) for shape in SHAPES]),
    Group("cell", "LSTM cell", [cell_case(*shape) for shape in CELL_SHAPES]),
]
