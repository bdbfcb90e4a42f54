import torch

from tests.fuzz.draws import fuzzed

GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}


def weights_of(draw, name, inputs, hidden, has_biases, projection=0):
    rows, scale = GATES[name] * hidden, max(hidden, inputs) ** -0.5
    shapes = [[rows, inputs], [rows, projection or hidden], *[[rows]] * (2 * has_biases)]
    shapes += [[projection, hidden]] * (projection > 0)
    return [draw.floats(*shape, scale=scale) for shape in shapes]


@fuzzed
def test_layers(draw):
    name, has_biases, form = (
        draw.choice(list(GATES)),
        draw.flag(),
        draw.choice(["time", "batch", "packed"]),
    )
    layers, directions = draw.choice([1, 1, 2]), draw.integer(1, 2)
    hidden, inputs = draw.size(140), draw.size(70)
    steps, batch = draw.sizes(17, 140, volume=min(1300, 2_000_000 // hidden**2))
    # Otherwise PyTorch's own layer takes it for no projection.
    projection = draw.size(hidden - 1) if name == "lstm" and hidden > 1 and draw.flag() else 0
    state = projection or hidden
    weights = [
        weight
        for depth in range(layers)
        for _ in range(directions)
        for weight in weights_of(
            draw, name, directions * state if depth else inputs, hidden, has_biases, projection
        )
    ]
    lengths = torch.randint(1, steps + 1, [batch])
    sizes = (lengths > torch.arange(lengths.max())[:, None]).sum(1)
    rows = {"time": [steps, batch], "batch": [batch, steps], "packed": [sizes.sum()]}[form]

    def run(x, h, c, *weights):
        options = (
            (h, c) if name == "lstm" else h,
            weights,
            has_biases,
            layers,
            0,
            True,
            directions == 2,
        )
        if form == "packed":
            return getattr(torch, name)(x, sizes, *options)
        return getattr(torch, name)(x, *options, form == "batch")

    states = [draw.floats(layers * directions, batch, size) for size in (state, hidden)]
    # Where ReLU's input is within rounding of 0, either gradient is right.
    gradients = name != "rnn_relu" and draw.choice([True, True, False])
    draw.compare(
        run, draw.floats(*rows, inputs), *states, *weights, gradients=gradients, terms=[1.0]
    )


@fuzzed
def test_cells(draw):
    name = draw.choice(list(GATES))
    batch, inputs, hidden = draw.sizes(140, 140, 260, volume=300_000)
    operands = [draw.floats(batch, size) for size in (inputs, hidden, hidden)]
    operands += weights_of(draw, name, inputs, hidden, draw.flag())
    if name == "rnn_relu":  # on a grid, so that the sums are exact and agree on the sign
        operands = [(x * 16).round() / 16 for x in operands]

    def run(x, h, c, *weights):
        return getattr(torch, f"{name}_cell")(x, (h, c) if name == "lstm" else h, *weights)

    draw.compare(run, *operands, terms=[1.0])
