"""Rounding at the edges, which the table of cases forgives or avoids."""

import math

import torch

import torch_npu


def quantize(values, dtype):
    return torch_npu.npu_quantize(torch.tensor(values).npu(), torch.ones(1).npu(), None, dtype)


def test_ties_round_to_even():
    assert quantize([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5], torch.qint8).tolist() == [-2, -2, 0, 0, 2, 2]


def test_extremes_saturate_and_nan_becomes_zero():
    extremes = [-math.inf, -1e20, math.nan, 1e20, math.inf]
    for dtype in (torch.int8, torch.uint8, torch.int32):
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        assert quantize(extremes, dtype).tolist() == [least, least, 0, most, most]


def test_a_cast_to_the_same_dtype_is_a_copy():
    x = torch.ones(3).npu()
    torch_npu.npu_dtype_cast(x, torch.float32).zero_()
    assert x.tolist() == [1, 1, 1]
