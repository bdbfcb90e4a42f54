"""Lowers each operation that has no region."""

import math

from softnpu._backend.triton import accesses, arithmetic, blocks
from softnpu._backend.triton.assembly import INTEGER, Assembly, Value
from softnpu._backend.triton.ttir import Operation

# A value of the IR. A block pointer is several scalars: a base, then sizes, strides and offsets. A
# descriptor has its padding in place of the offsets.
Parts = list[Value]

_WITHOUT_EFFECT = {"gpu.barrier", "ttg.barrier", "ttg.local_barrier", "llvm.intr.assume"}


def _rearrange(code: Assembly, operation: Operation, operands: Parts) -> Parts | None:
    first, shape = operands[0], operation.types[0].shape
    match operation.name:
        case "tt.splat" | "tt.unsplat" | "tt.expand_dims" | "tt.reshape":
            return [first.reshaped(shape)]
        case "tt.broadcast":
            return [blocks.broadcast(code, first, shape)]
        case "tt.trans":
            return [blocks.permute(code, first, operation.integers("order"))]
        case "tt.cat":
            return [blocks.concatenate(code, operands, 0)]
        case "tt.join":
            halves = [operand.reshaped([*first.shape, 1]) for operand in operands]
            return [blocks.concatenate(code, halves, len(first.shape))]
        case "tt.split":
            halves = [blocks.select(code, first, len(shape), range(it, it + 1)) for it in (0, 1)]
            return [half.reshaped(shape) for half in halves]
    return None


def _combine(code: Assembly, operation: Operation, operands: Parts) -> Parts | None:
    """Operations whose result mixes many elements."""
    first, kind = operands[0], operation.types[0]
    match operation.name:
        case "tt.gather":
            [axis] = operation.integers("axis")
            numbers = [*blocks.around(first.shape, axis), kind.shape[axis]]
            code.emit("gather", result := code.new(kind), operands, numbers)
        case "tt.dot":
            factors = [code.copied(it) if it.is_uniform else it for it in operands[:2]]
            numbers = [math.prod(kind.shape[:-2]), *first.shape[-2:], kind.shape[-1]]
            code.emit("dot", result := code.copied(operands[2]), factors, numbers)
        case "tt.histogram":
            masked = [*operands, code.constant(True, arithmetic.MASK)][:2]
            code.emit("histogram", result := code.new(kind), masked, [math.prod(first.shape)])
        case "tt.extern_elementwise" if operation.text("symbol") == "sort":
            code.emit("sort", result := code.copied(first), numbers=[kind.shape[-1]])
        case _:
            return None
    return [result]


def _on_tiles(code: Assembly, operation: Operation, operands: list[Parts]) -> list[Parts] | None:
    """Operations on block pointers and descriptors."""
    name, tile = operation.name, operands[0]
    rest = [part for operand in operands[1:] for part in operand]
    if name == "tt.make_tensor_ptr":
        return [tile + rest]
    if name == "tt.make_tensor_descriptor":
        assert tile[0].type.pointee
        return [[*tile, *rest, accesses.padding_of(code, operation, tile[0].type.pointee)]]
    if len(tile) == 1:
        return None
    if name == "tt.advance":
        moves = zip(tile[-len(rest) :], rest, strict=True)
        return [tile[: -len(rest)] + [code.map("addi", INTEGER, *move) for move in moves]]

    stored = None if operation.types else rest.pop(0)
    kind = stored.type if stored else operation.types[0]
    if name in ("tt.descriptor_load", "tt.descriptor_store"):
        parts, padding, checked = tile[:-1] + rest, tile[-1], list(range(len(rest)))
    elif name in ("tt.load", "tt.store"):
        parts, checked = tile, operation.integers("boundaryCheck")
        padding = accesses.padding_of(code, operation, kind)
    else:
        raise NotImplementedError(f"{code.place}: Triton on npu has no {name} of a block pointer")
    pointers, mask = accesses.tile_of(code, parts, kind.shape, checked)
    if stored:
        accesses.store(code, pointers, stored, mask)
        return []
    return [[accesses.load(code, kind, pointers, mask, padding)]]


def _print(code: Assembly, operation: Operation, operands: Parts) -> None:
    prefix, is_hex = operation.text("prefix"), operation.attribute("hex") == "true"
    if not operands:
        code.emit("print", None, numbers=[0], text=prefix)
    for value, is_signed in zip(operands, operation.integers("isSigned"), strict=True):
        numbers = [math.prod(value.shape), is_signed, int(is_hex)]
        code.emit("print", None, [value], numbers, element=value.type.element, text=prefix)


def _on_blocks(code: Assembly, operation: Operation, operands: Parts) -> Parts:
    match operation.name:
        case "arith.constant" | "ub.poison":
            return [arithmetic.constant(code, operation)]
        case "tt.make_range":
            return [code.count_from(operation.integers("start")[0], operation.types[0])]
        case "tt.get_program_id" | "tt.get_num_programs":
            result = code.new(operation.types[0])
            code.emit(
                operation.name.removeprefix("tt."), result, numbers=operation.integers("axis")
            )
            return [result]
        case "tt.addptr":
            return [accesses.add_offsets(code, *operands)]
        case "tt.load":
            return [accesses.load(code, operation.types[0], *operands)]
        case "tt.atomic_rmw" | "tt.atomic_cas":
            return [accesses.atomic(code, operation, operands)]
        case "tt.store":
            accesses.store(code, *operands)
        case "tt.assert":
            code.emit("assert", None, operands, text=operation.text("message"))
        case "tt.print":
            _print(code, operation, operands)
        case name if name in _WITHOUT_EFFECT:
            pass
        case name if name == "tt.split" or (operands and len(operation.types) == 1):
            return (
                _rearrange(code, operation, operands)
                or _combine(code, operation, operands)
                or [arithmetic.elementwise(code, operation, operands)]
            )
        case name:
            raise NotImplementedError(f"{code.place}: Triton on npu has no {name}")
    return []


def lower(code: Assembly, operation: Operation, operands: list[Parts]) -> list[Parts]:
    """Append the operation's instructions, and return its results."""
    if operands and (results := _on_tiles(code, operation, operands)) is not None:
        return results
    return [[it] for it in _on_blocks(code, operation, [value for [value] in operands])]
