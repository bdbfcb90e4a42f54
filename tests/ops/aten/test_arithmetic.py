"""Arithmetic on elements, on single tensors and on lists, and casts."""

import itertools

import pytest
import torch

from tests.support import FLOATS, assert_rounded_once, each_float, random

pytestmark = pytest.mark.kernels
SHAPES = [(), (67,), (0, 2), (301, 130)]
# A name, its tensor operands, and its other arguments.
CALLS = [
    ("add", 2, [], {"alpha": 0.3}),
    ("add", 1, [1001.25], {}),
    ("sub", 2, [], {"alpha": 5}),
    ("sub", 1, [3], {}),
    ("mul", 2, [], {}),
    ("mul", 1, [0.1], {}),
    ("div", 2, [], {}),
    ("div", 1, [7], {}),
    ("neg", 1, [], {}),
    ("sqrt", 1, [], {}),
    ("addcmul", 3, [], {"value": 0.1}),
    ("addcdiv", 3, [], {"value": -2}),
    ("lerp", 2, [0.1], {}),
    ("lerp", 2, [0.9], {}),
]


@each_float
@pytest.mark.parametrize(("name", "count", "args", "kwargs"), CALLS)
@pytest.mark.parametrize("suffix", ["", "_"])
def test_tensors_and_lists(dtype, name, count, args, kwargs, suffix):
    exact = [[random(*shape, dtype=dtype) for shape in SHAPES] for _ in range(count)]
    expected = [getattr(torch, name)(*each, *args, **kwargs) for each in zip(*exact, strict=True)]

    def on_npu():
        return [[x.to("npu", dtype) for x in tensors] for tensors in exact]

    singly = [
        getattr(torch.Tensor, name + suffix)(*each, *args, **kwargs)
        for each in zip(*on_npu(), strict=True)
    ]
    lists = on_npu()
    together = getattr(torch, f"_foreach_{name}{suffix}")(*lists, *args, **kwargs)
    assert [x._version for x in lists[0]] == [len(suffix)] * len(SHAPES)
    for actual, reference, first in zip(
        [*singly, *together], expected * 2, exact[0] * 2, strict=True
    ):
        assert_rounded_once(actual, reference, dtype, fp32_error=2e-7, terms=[first])


def test_a_scalar_for_each_tensor():
    tensors = [torch.ones(2, device="npu"), torch.ones(1, dtype=torch.half, device="npu:1")]
    torch._foreach_mul_(tensors, [2, 0.5])
    assert [x.tolist() for x in tensors] == [[2, 2], [0.5]]


def test_lists_that_overlap_or_mix_run_in_order():
    x, counts = torch.ones(100_000, device="npu"), torch.ones(2, dtype=torch.long, device="npu")
    torch._foreach_add_([x, x, x[:5]], 1)
    torch._foreach_add_([counts, x[::2]], 1)
    assert (x[3:7].tolist(), counts.tolist()) == ([4, 5, 3, 4], [2, 2])
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_add([x], [x, x])


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, repeat=2)))
def test_casts_equal_the_cpu_s(source, target):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    x = torch.cat([torch.randn(70_001), *(patterns.view(half).float() for half in FLOATS[1:])]).to(
        source
    )
    torch.testing.assert_close(
        x.npu().to(target).cpu(), x.to(target), rtol=0, atol=0, equal_nan=True
    )
