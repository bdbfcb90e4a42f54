"""Changes of shape, reductions and scans, all made of one instruction: a strided copy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from softnpu._backend.triton.assembly import Assembly, Value

# From the left operands followed by the right ones, all blocks of one shape.
Combine = Callable[[list[Value]], list[Value]]


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _copy(
    code: Assembly,
    target: Value,
    source: Value,
    starts: tuple[int, int],
    axes: Sequence[tuple[int, int, int]],
) -> None:
    """Each axis is a size, the target's stride and the source's."""
    merged: list[tuple[int, int, int]] = []
    for size, to, origin in axes:
        origin *= not source.is_uniform
        if merged and merged[-1][1:] == (to * size, origin * size):
            merged[-1] = (merged[-1][0] * size, to, origin)
        elif size > 1:
            merged.append((size, to, origin))
    numbers = [starts[0], 0 if source.is_uniform else starts[1]]
    code.emit("copy", target, [source], numbers + [n for it in merged or [(1, 0, 0)] for n in it])


def _view(
    code: Assembly, value: Value, shape: Sequence[int], strides: Sequence[int], start: int = 0
) -> Value:
    if value.is_uniform:
        return value.reshaped(shape)
    result = code.new(replace(value.type, shape=tuple(shape)))
    _copy(code, result, value, (0, start), list(zip(shape, _strides(shape), strides, strict=True)))
    return result


def around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """The shape as [outer, length, inner]."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def broadcast(code: Assembly, value: Value, shape: Sequence[int]) -> Value:
    """Repeat `value` along its axes of size 1."""
    if value.is_uniform or math.prod(shape) == value.register.size:
        return value.reshaped(shape)
    pairs = zip(value.shape, _strides(value.shape), strict=True)
    return _view(code, value, shape, [stride * (size > 1) for size, stride in pairs])


def permute(code: Assembly, value: Value, order: Sequence[int]) -> Value:
    """As `Tensor.permute`."""
    strides = _strides(value.shape)
    return _view(code, value, [value.shape[it] for it in order], [strides[it] for it in order])


def select(code: Assembly, value: Value, axis: int, positions: range) -> Value:
    """Those positions along an axis."""
    shape, strides = list(value.shape), _strides(value.shape)
    start = positions.start * strides[axis]
    shape[axis], strides[axis] = len(positions), strides[axis] * positions.step
    return _view(code, value, shape, strides, start)


def concatenate(code: Assembly, values: Sequence[Value], axis: int) -> Value:
    """As `torch.cat`."""
    shape = list(values[0].shape)
    shape[axis] = sum(value.shape[axis] for value in values)
    result, strides = code.new(replace(values[0].type, shape=tuple(shape))), _strides(shape)
    start = 0
    for value in values:
        axes = list(zip(value.shape, strides, _strides(value.shape), strict=True))
        _copy(code, result, value, (start, 0), axes)
        start += value.shape[axis] * strides[axis]
    return result


def _combine_parts(
    code: Assembly, values: list[Value], axis: int, combine: Combine, left: range, right: range
) -> list[Value]:
    operands = [select(code, value, axis, part) for part in (left, right) for value in values]
    return [result.reshaped(operands[0].shape) for result in combine(operands)]


def reduce(code: Assembly, values: list[Value], axis: int, combine: Combine) -> list[Value]:
    """Combine neighbours until one is left, which keeps their order and a sum's error small."""
    while (length := values[0].shape[axis]) > 1:
        left, right = range(0, length - 1, 2), range(1, length, 2)
        pairs = _combine_parts(code, values, axis, combine, left, right)
        if length % 2:
            lasts = [select(code, value, axis, range(length - 1, length)) for value in values]
            pairs = [concatenate(code, parts, axis) for parts in zip(pairs, lasts, strict=True)]
        values = pairs
    return [value.reshaped(value.shape[:axis] + value.shape[axis + 1 :]) for value in values]


def flip(code: Assembly, value: Value, axis: int) -> Value:
    """Reverse an axis."""
    return select(code, value, axis, range(value.shape[axis])[::-1])


def scan(code: Assembly, values: list[Value], axis: int, combine: Combine) -> list[Value]:
    """Hillis and Steele's: each round doubles the run of elements that a position covers."""
    length, run = values[0].shape[axis], 1
    while run < length:
        rest = _combine_parts(code, values, axis, combine, range(length - run), range(run, length))
        done = [select(code, value, axis, range(run)) for value in values]
        values = [concatenate(code, parts, axis) for parts in zip(done, rest, strict=True)]
        run *= 2
    return values
