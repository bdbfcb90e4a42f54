"""Triton's language on the device, against PyTorch in float64."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cann import extension

from tests.support import assert_rounded_once, each_float, random


def on_device(*tensors, dtype=None):
    return [tensor.to("npu", dtype) for tensor in tensors]


@triton.jit
def softmax(x, out, columns, BLOCK: tl.constexpr):
    places = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    is_inside = tl.arange(0, BLOCK) < columns
    row = tl.load(x + places, is_inside, -float("inf"), care_padding=False).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + places, weights / tl.sum(weights), is_inside)


@each_float
@pytest.mark.parametrize("block", [37, 64])
def test_a_row_s_softmax_in_a_block_of_any_size(dtype, block):
    exact = random(900, 37, dtype=dtype)
    x, out = on_device(exact, exact, dtype=dtype)
    softmax[(900,)](x, out, 37, block)
    assert_rounded_once(out, exact.softmax(1), dtype)


@triton.autotune([triton.Config({"BLOCK": it}) for it in (16, 8)], key=["depth"])
@triton.jit
def product(a, b, out, rows, depth, columns, BLOCK: tl.constexpr):
    top, left = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    a_tile = tl.make_block_ptr(a, (rows, depth), (depth, 1), (top, 0), (BLOCK, BLOCK), (1, 0))
    b_tile = tl.make_block_ptr(b, (columns, depth), (depth, 1), (left, 0), (BLOCK, BLOCK), (1, 0))
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for _ in range(0, depth, BLOCK):
        x = tl.load(a_tile, boundary_check=(0, 1), padding_option="zero")
        y = tl.load(b_tile, boundary_check=(0, 1), padding_option="zero")
        total = tl.dot(x, tl.trans(y), total)
        a_tile, b_tile = tl.advance(a_tile, (0, BLOCK)), tl.advance(b_tile, (0, BLOCK))
    row, column = top + tl.arange(0, BLOCK)[:, None], left + tl.arange(0, BLOCK)[None, :]
    tl.store(out + row * columns + column, total, (row < rows) & (column < columns))


@each_float
def test_an_autotuned_product_through_block_pointers(dtype):
    a, b = random(19, 41, dtype=dtype), random(23, 41, dtype=dtype)
    out = torch.empty(19, 23, dtype=dtype, device="npu")
    product[lambda it: [triton.cdiv(n, it["BLOCK"]) for n in out.shape]](
        *on_device(a, b, dtype=dtype), out, 19, 41, 23
    )
    assert_rounded_once(out, a @ b.T, dtype)


@triton.jit
def apply(function: tl.constexpr, x, y, out, COUNT: tl.constexpr):
    places = tl.arange(0, COUNT)
    tl.store(out + places, function(tl.load(x + places), tl.load(y + places)))


@triton.jit
def integers(x, y):
    return tl.where(x < y, x // y + x % y, (x >> 1) ^ (x * y)) + tl.cumsum(y, reverse=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integers_wrap_and_divide_as_in_c(dtype):
    x, y = torch.randint(-128, 128, [50]).to(dtype), torch.randint(1, 128, [50]).to(dtype)
    out = torch.empty(50, dtype=dtype, device="npu")
    apply[(1,)](integers, *on_device(x, y), out, 50)
    first = x.div(y, rounding_mode="trunc") + x.fmod(y)
    assert out.cpu().equal(
        (torch.where(x < y, first, (x >> 1) ^ (x * y)) + y.flip(0).cumsum(0).flip(0)).to(dtype)
    )


@triton.jit
def multiply_and_add(x, y):
    return x * y + y


@each_float
def test_each_operation_rounds_to_its_dtype(dtype):
    x, y = torch.randn(2, 300).to(dtype)
    out = torch.empty(300, dtype=dtype, device="npu")
    apply[(1,)](multiply_and_add, *on_device(x, y), out, 300)
    assert out.cpu().equal(x * y + y)


@triton.jit
def with_extensions(x, y):
    part = extension.extract_slice(extension.sort(x, descending=True), [1], [3], [2])
    return extension.insert_slice(y, libdevice.tanh(part), [6], [3], [1]) + extension.get_element(
        x, [tl.argmax(y, 0)]
    )


def test_triton_ascend_s_extensions():
    x, y = random(10), random(10)
    out = torch.empty(10, device="npu")
    apply[(1,)](with_extensions, *on_device(x, y, dtype=torch.float32), out, 10)
    expected = y.slice_scatter(x.sort(descending=True).values[1:7:2].tanh(), start=6, end=9)
    assert_rounded_once(out, expected + x[y.argmax()], torch.float32)


@triton.jit
def count_collatz_steps(histogram):
    number, steps = tl.program_id(0), 0
    if number == 0:
        return
    while number - 1 and not steps // 100:
        if number % 2 == 0:
            number //= 2
        else:
            number = 3 * number + 1
        steps += 1
    tl.atomic_add(histogram + steps, 1)


def test_loops_branches_and_atomics():
    histogram = torch.zeros(20, dtype=torch.int32, device="npu")
    count_collatz_steps[(11,)](histogram)
    assert histogram.cpu().equal(torch.tensor([0, 1, 7, 2, 5, 8, 16, 3, 19, 6]).bincount().int())


@triton.jit
def uniform(out, seed):
    places = tl.arange(0, 4096)
    tl.store(out + places, tl.rand(seed, places))


def test_random_numbers_are_uniform_and_follow_their_seed():
    draws = torch.empty(3, 4096, device="npu")
    for row, seed in zip(draws, (7, 7, 1 << 40), strict=True):
        uniform[(1,)](row, seed)
    assert draws[0].equal(draws[1]) and not draws[0].equal(draws[2])
    # Kolmogorov and Smirnov's bound, for a level of 0.001.
    assert (draws.sort().values.cpu() - torch.linspace(0, 1, 4096)).abs().max() < 1.95 / 64


@triton.jit
def convert(x, out, MODE: tl.constexpr):
    places = tl.arange(0, 8)
    values = tl.load(x + places)
    tl.store(out + places, values.cast(out.dtype.element_ty, overflow_mode=MODE))


@pytest.mark.parametrize("target", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize(
    "source", [torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.uint8, torch.int64]
)
def test_a_saturating_cast_clamps_to_the_type_s_range(source, target):
    ends = torch.finfo(source) if source.is_floating_point else torch.iinfo(source)
    middle = torch.tensor([-300.0, -1.5, 0, 126.5, 128, 40000]).clamp(ends.min, ends.max)
    x = torch.cat([torch.tensor([ends.min, ends.max], dtype=source), middle.to(source)])
    out = torch.empty(8, dtype=target, device="npu")
    convert[(1,)](x.npu(), out, "saturate")
    limits = torch.iinfo(target)
    assert out.tolist() == [min(max(int(value), limits.min), limits.max) for value in x.tolist()]


def test_a_truncating_cast_wraps_and_other_modes_are_refused():
    x, out = torch.arange(124, 132).npu(), torch.empty(8, dtype=torch.int8, device="npu")
    convert[(1,)](x, out, "trunc")
    assert out.tolist() == [124, 125, 126, 127, -128, -127, -126, -125]
    with pytest.raises(triton.CompilationError) as caught:
        convert[(1,)](x, out, "wrap")
    assert "overflow_mode must be" in str(caught.value.__cause__)
