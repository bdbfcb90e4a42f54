"""Matrix products, attention and convolution."""

import math

import torch.nn.functional as F

from benchmarks.harness import Case, Group, gradient_case, random_tensor


def linear_case(rows, inputs, outputs):
    shapes = [(rows, inputs), (outputs, inputs), (outputs,)]
    return gradient_case(
        f"linear, {rows} x {inputs} x {outputs}", F.linear, shapes, 6 * rows * inputs * outputs
    )


def product_case(*batch, m, k, n):
    def build(device, dtype):
        a, b = (random_tensor((*batch, *shape), device, dtype) for shape in [(m, k), (k, n)])
        return lambda: [a @ b]

    label = f"{'bmm' if batch else 'mm'}, {' x '.join(map(str, (*batch, m, k, n)))}"
    return Case(label, build, 2 * math.prod(batch) * m * k * n)


def decoding_case(rows, transposed):
    # A model's weights do not stay in cache between tokens, so several take turns.
    size, count = 4096, 4

    def build(device, dtype):
        x = random_tensor((rows, size), device, dtype)
        weights = [random_tensor((size, size), device, dtype) for _ in range(count)]
        return lambda: [x @ (weight.T if transposed else weight) for weight in weights]

    return Case(
        f"{'linear' if transposed else 'mm'}, {rows} rows", build, elements_read=count * size * size
    )


def attention_case(batch, heads, length, width, causal):
    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=causal)

    shape = (batch, heads, length, width)
    operations = 14 * math.prod(shape) * length / (1 + causal)
    label = " x ".join(map(str, shape)) + ", causal" * causal
    return gradient_case(label, attend, [shape] * 3, operations)


def convolution_case(function, input_shape, weight_shape, **options):
    label = f"{function.__name__}, {input_shape} by {weight_shape}"
    label += "".join(f", {name} {value}" for name, value in options.items())
    return gradient_case(label, lambda *x: function(*x, **options), [input_shape, weight_shape])


PRODUCTS = [
    linear_case(64, 64, 64),
    linear_case(127, 301, 75),
    linear_case(256, 512, 512),
    linear_case(1000, 769, 2047),
    product_case(m=64, k=64, n=64),
    product_case(m=65, k=2048, n=333),
    product_case(m=1024, k=1024, n=1024),
    product_case(m=2048, k=2048, n=2048),
    product_case(32, m=64, k=64, n=64),
    product_case(7, m=257, k=129, n=513),
]
DECODING = [
    *(decoding_case(rows, True) for rows in (1, 2, 4, 8)),
    *(decoding_case(rows, False) for rows in (1, 7)),
]
ATTENTION = [
    attention_case(4, 8, 256, 64, True),
    attention_case(2, 3, 333, 40, False),
    attention_case(2, 8, 512, 64, True),
    attention_case(1, 4, 1025, 128, False),
    attention_case(1, 4, 2048, 64, True),
]
CONVOLUTIONS = [
    convolution_case(F.conv1d, (8, 64, 501), (128, 64, 5)),
    convolution_case(F.conv2d, (8, 3, 112, 112), (32, 3, 7, 7), stride=2),
    convolution_case(F.conv2d, (16, 64, 28, 28), (64, 64, 3, 3), padding=1),
    convolution_case(F.conv2d, (4, 256, 7, 7), (512, 256, 1, 1)),
    convolution_case(F.conv2d, (8, 96, 29, 29), (96, 1, 3, 3), groups=96),
    convolution_case(F.conv_transpose2d, (8, 64, 15, 15), (64, 32, 4, 4), stride=2),
    convolution_case(F.conv3d, (2, 16, 12, 20, 20), (32, 16, 3, 3, 3)),
]
GROUPS = [
    Group("product", "Linear, mm and bmm", PRODUCTS),
    Group("decoding", "Decoding against 4,096 x 4,096", DECODING),
    Group("attention", "Attention", ATTENTION),
    Group("convolution", "Convolution", CONVOLUTIONS),
]
