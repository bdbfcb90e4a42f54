"""Lowers constants, casts, comparisons and the other operations on each element."""

from dataclasses import replace

from softnpu import _C
from softnpu._backend.triton.assembly import INTEGER, Assembly, Value
from softnpu._backend.triton.ttir import Operation, Type

MASK = Type("i1")

_UNSIGNED = {"divui", "remui", "shrui", "mulhiui", "uitofp", "extui"}
_RENAMED = {
    "precise_sqrt": "sqrt",
    "precise_divf": "divf",
    **dict.fromkeys(["trunci", "extui", "truncf", "fp_to_fp"], "narrow"),
}
# By the numbers of MLIR's predicates. The machine has no "greater", so ">" swaps the operands.
_PREDICATES = {
    "cmpi": dict(
        enumerate(["eq", "ne", "slt", "sle", ">slt", ">sle", "ult", "ule", ">ult", ">ule"])
    ),
    "cmpf": {1: "oeq", 2: ">olt", 3: ">ole", 4: "olt", 5: "ole", 13: "une"},
}


def _bits_of(kind: Type) -> Type:
    return Type(f"i{kind.bits}", kind.shape)


def encode(code: Assembly, value: Value) -> Value:
    """The integer that has the value's bits in memory."""
    if value.type.pointee:
        return code.map("andi", INTEGER, value, code.constant((1 << _C.TRITON_ADDRESS_BITS) - 1))
    if value.type.is_floating and value.type.bits < 64:
        return code.map("encode", _bits_of(value.type), value, element=value.type.element)
    return value


def decode(code: Assembly, bits: Value, kind: Type) -> Value:
    """The reverse of `encode`. A pointer that is made so belongs to no parameter."""
    if kind.is_floating and kind.bits < 64:
        return code.map("decode", kind, bits)
    return Value(bits.register, kind).reshaped(bits.shape)


def _zero_extended(code: Assembly, value: Value) -> Value:
    if value.type.bits == 64:
        return value
    return code.map("andi", INTEGER, value, code.constant((1 << value.type.bits) - 1))


def constant(code: Assembly, operation: Operation) -> Value:
    """A number, or a block of equal ones. MLIR gives some floating numbers as their bits."""
    [kind] = operation.types
    text = (operation.attribute("value") or "").removeprefix("dense<").removesuffix(">")
    if text.startswith("0x"):
        bits = int.from_bytes(int(text, 16).to_bytes(8, "little"), "little", signed=True)
        return decode(code, code.constant(bits, _bits_of(kind)), kind)
    if text in ("true", "false", "#ub.poison"):
        return code.constant(text == "true", kind)
    return code.constant(float(text) if kind.is_floating else int(text), kind)


def elementwise(code: Assembly, operation: Operation, operands: list[Value]) -> Value:
    """Most operations have their MLIR name in the machine, which refuses those that it lacks."""
    [kind] = operation.types
    name, first = operation.name.rpartition(".")[2], operands[0]
    if name in _PREDICATES:
        predicate = _PREDICATES[name][operation.integers("predicate")[0]]
        ordered = reversed(operands) if predicate.startswith(">") else operands
        return code.map(predicate.lstrip(">"), kind, *ordered)
    if name in _UNSIGNED:
        operands = [_zero_extended(code, operand) for operand in operands]
    match name:
        case "extsi" | "extf":
            return Value(first.register, kind).reshaped(first.shape)
        case "bitcast" if kind.pointee or kind.element == first.type.element:
            return Value(first.register, kind).reshaped(first.shape)
        case "bitcast" | "ptr_to_int" | "int_to_ptr":
            return decode(code, encode(code, first), kind)
        case "fp_to_fp" if operation.integers("rounding") == [0]:
            return code.map("round_toward_zero", kind, first)
        case "mulhiui" if kind.bits < 64:
            product = code.map("muli", INTEGER, *operands)
            return code.map("shrui", kind, product, code.constant(kind.bits))
        case "negf":
            return code.map("mulf", kind, first, code.constant(-1, replace(kind, shape=())))
        case "clampf":
            propagates_nan = operation.integers("propagateNan") != [0]
            most, least = ("maximumf", "minimumf") if propagates_nan else ("maxnumf", "minnumf")
            return code.map(least, kind, code.map(most, kind, first, operands[1]), operands[2])
        case "extern_elementwise":
            name = operation.text("symbol")
    return code.map(_RENAMED.get(name, name), kind, *operands)
