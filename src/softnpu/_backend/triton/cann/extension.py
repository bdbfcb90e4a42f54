"""Slices, elements and sorting of blocks, in terms of what stock Triton has."""

import contextlib
from collections.abc import Sequence
from typing import Any

from triton.language import core

from softnpu._backend.triton.cann.libdevice import call_library


def _constant(value: Any) -> Any:
    return value.value if isinstance(value, core.constexpr) else value


def _axes(block: Any, *lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    if any(len(it) != len(block.shape) for it in lists):
        raise ValueError(f"offsets, sizes and strides must each have {len(block.shape)} entries")
    return [tuple(map(_constant, entries)) for entries in zip(*lists, strict=True)]


def _along(vector: Any, axis: int, block: Any, semantic: Any) -> Any:
    """`vector` along an axis, and repeated along the block's others."""
    shape = list(map(_constant, block.shape))
    shape[axis] = _constant(vector.shape[0])
    thin = [size if it == axis else 1 for it, size in enumerate(shape)]
    return semantic.broadcast_impl_shape(semantic.reshape(vector, thin, False), shape)


@core.builtin
def extract_slice(ful: Any, offsets: Any, sizes: Any, strides: Any, _semantic: Any = None) -> Any:
    """A part of the block `ful`. Only the offsets may be known at run time."""
    for axis, (offset, size, stride) in enumerate(_axes(ful, offsets, sizes, strides)):
        if isinstance(offset, int) and (offset, size, stride) == (0, _constant(ful.shape[axis]), 1):
            continue
        steps = _semantic.mul(_semantic.arange(0, size), stride, False)
        positions = _semantic.add(steps, offset, False)
        ful = _semantic.gather(ful, _along(positions, axis, ful, _semantic), axis)
    return ful


@core.builtin
def insert_slice(
    ful: Any, sub: Any, offsets: Any, sizes: Any, strides: Any, _semantic: Any = None
) -> Any:
    """The block `ful`, with `sub` in place of the part that `extract_slice` would give."""
    semantic, axes = _semantic, _axes(ful, offsets, sizes, strides)
    if [size for _, size, _ in axes] != list(map(_constant, sub.shape)):
        raise ValueError(f"sizes must be the shape of the slice, which is {sub.type}")
    is_inside = semantic.to_tensor(True)
    for axis, (offset, size, stride) in enumerate(axes):
        distance = semantic.sub(semantic.arange(0, _constant(ful.shape[axis])), offset, False)
        position = semantic.floordiv(distance, stride)
        sub = semantic.gather(sub, _along(position, axis, sub, semantic), axis)
        for holds in (
            semantic.greater_equal(distance, semantic.to_tensor(0)),
            semantic.less_than(position, semantic.to_tensor(size)),
            semantic.equal(semantic.mod(distance, stride), semantic.to_tensor(0)),
        ):
            is_inside = semantic.and_(is_inside, _along(holds, axis, ful, semantic))
    return semantic.where(is_inside, sub, ful)


@core.builtin
def get_element(src: Any, indice: Any, _semantic: Any = None) -> Any:
    """One element of a block, as a scalar."""
    ones = [1] * len(src.shape)
    return _semantic.unsplat(extract_slice(src, indice, ones, ones, _semantic=_semantic))


@core.builtin
def sort(ptr: Any, dim: Any = -1, descending: Any = False, _semantic: Any = None) -> Any:
    """The block `ptr` in order along its last axis, which may have any size."""
    last = len(ptr.shape) - 1
    if _constant(dim) not in (-1, last):
        raise ValueError(f"sort works along the last axis only, but dim is {_constant(dim)}")
    ordered = call_library("sort", [ptr], ptr.dtype, _semantic)
    if not _constant(descending):
        return ordered
    length = _constant(ptr.shape[last])
    backwards = _semantic.sub(length - 1, _semantic.arange(0, length), False)
    return _semantic.gather(ordered, _along(backwards, last, ptr, _semantic), last)


@core.builtin
def compile_hint(ptr: Any, hint_name: Any, hint_val: Any = None, _semantic: Any = None) -> None:
    """Advice for the chip's compiler. It has no effect here."""


@core.builtin
def multibuffer(src: Any, size: Any, _semantic: Any = None) -> None:
    """Asks the chip's compiler to overlap copies with arithmetic. It has no effect here."""


class scope(contextlib.nullcontext[None]):
    """Chooses the kind of core for a `with` block. It has no effect here."""

    def __init__(self, core_mode: Any, _semantic: Any = None) -> None:
        if _constant(core_mode) not in ("cube", "vector"):
            raise ValueError(
                f"core_mode must be 'cube' or 'vector', but is {_constant(core_mode)!r}"
            )
        super().__init__()
