"""Lowers pointers, loads, stores and atomics."""

import math
from collections.abc import Sequence
from dataclasses import replace

from softnpu._backend.triton import blocks
from softnpu._backend.triton.arithmetic import MASK, decode, encode
from softnpu._backend.triton.assembly import INTEGER, Assembly, Value
from softnpu._backend.triton.ttir import Operation, Type

_PAD_WITH_NAN = [2]
_COMPARE_AND_SWAP = 11


def _in_memory(kind: Type) -> str:
    return f"i{max(kind.bits, 8)}"


def add_offsets(code: Assembly, pointers: Value, offsets: Value) -> Value:
    """Offsets count elements."""
    assert pointers.type.pointee
    size = code.constant(max(pointers.type.pointee.bits, 8) // 8)
    return code.map("addptr", pointers.type, pointers, offsets, size)


def tile_of(
    code: Assembly, parts: Sequence[Value], shape: Sequence[int], checked: Sequence[int]
) -> tuple[Value, Value]:
    """The pointers and the mask of a tile, from a base and each axis's size, stride and offset."""
    rank = len(shape)
    pointers, mask = parts[0].reshaped(shape), code.constant(True, MASK)
    for axis, length in enumerate(shape):
        size, stride, offset = parts[1 + axis :: rank]
        along = Type("i64", tuple(length if it == axis else 1 for it in range(rank)))
        index = code.map("addi", INTEGER, code.count_from(0, along), offset)
        distance = blocks.broadcast(code, code.map("muli", INTEGER, index, stride), shape)
        pointers = add_offsets(code, pointers, distance)
        if axis in checked:
            is_inside = code.map(
                "andi",
                MASK,
                code.map("sle", MASK, code.constant(0), index),
                code.map("slt", MASK, index, size),
            )
            mask = code.map("andi", MASK, mask, blocks.broadcast(code, is_inside, shape))
    return pointers, mask


def padding_of(code: Assembly, operation: Operation, kind: Type) -> Value:
    """What a tile holds outside its tensor."""
    is_nan = operation.integers("padding") == _PAD_WITH_NAN
    return code.constant(math.nan if is_nan else 0, replace(kind, shape=()))


def load(
    code: Assembly,
    kind: Type,
    pointers: Value,
    mask: Value | None = None,
    other: Value | None = None,
) -> Value:
    """Masked elements are `other`, or zero."""
    mask = mask or code.constant(True, MASK)
    bits, count = code.new(Type(_in_memory(kind), kind.shape)), math.prod(kind.shape)
    code.emit("load", bits, [pointers, mask], [count], text="a load")
    loaded = decode(code, bits, kind)
    if kind.bits == 1:
        loaded = code.map("ne", kind, bits, code.constant(0))
    return code.map("select", kind, mask, loaded, other) if other else loaded


def store(code: Assembly, pointers: Value, values: Value, mask: Value | None = None) -> None:
    """Without a mask, every element."""
    bits = encode(code, values)
    if values.type.bits == 1:
        bits = code.map("andi", INTEGER, values, code.constant(1))
    operands = [pointers, mask or code.constant(True, MASK), bits]
    count = math.prod(pointers.shape)
    code.emit("store", None, operands, [count], element=_in_memory(values.type), text="a store")


def atomic(code: Assembly, operation: Operation, operands: list[Value]) -> Value:
    """Returns what the memory held."""
    result = code.new(operation.types[0])
    if operation.name == "tt.atomic_cas":
        pointers, expected, values = operands
        ordered, kind = [pointers, code.constant(True, MASK), values, expected], _COMPARE_AND_SWAP
    else:
        pointers, values, mask = [*operands, code.constant(True, MASK)][:3]
        ordered, [kind] = [pointers, mask, values], operation.integers("atomic_rmw_op")
    code.emit("atomic", result, ordered, [result.register.size, kind], text="an atomic")
    return result
