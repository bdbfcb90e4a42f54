"""Activations and upsampling, forward and backward."""

import functools

import torch.nn.functional as F

from benchmarks.harness import Group, gradient_case


def upsample_case(shape, scale, align_corners):
    function = functools.partial(
        F.interpolate, scale_factor=scale, mode="linear", align_corners=align_corners
    )
    return gradient_case(f"{' x '.join(map(str, shape))}, by {scale}", function, [shape])


ACTIVATIONS = [
    gradient_case(f"{function.__name__}, {count:,}", function, [(count,)])
    for function in (F.hardsigmoid, F.leaky_relu)
    for count in (2**19, 1_000_003, 2**22, 9_000_001, 2**24)
]
UPSAMPLING = [
    upsample_case((1008, 33, 3), 5, True),
    upsample_case((170, 130, 15), 2, False),
    upsample_case((16, 64, 1024), 4, False),
    upsample_case((7, 31, 2001), 0.6, False),
    upsample_case((3, 4, 50_001), 2.5, True),
    upsample_case((1, 2, 400_000), 2, False),
]
GROUPS = [
    Group("activation", "Hardsigmoid and leaky ReLU", ACTIVATIONS),
    Group("upsample", "Linear upsampling", UPSAMPLING),
]
