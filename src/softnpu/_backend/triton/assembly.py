"""The instructions of csrc/triton/, on registers that get their places last."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from softnpu._backend.triton.ttir import Type

INTEGER = Type("i64")


@dataclass(eq=False)
class Register:
    """Lanes of the machine. A block whose elements are all equal takes one."""

    size: int
    offset: int = 0
    # What it is computed from, so that a store can be traced to a parameter.
    sources: set["Register"] = field(default_factory=set, repr=False)


@dataclass(frozen=True)
class Value:
    """A register, seen as a row-major block."""

    register: Register
    type: Type

    @property
    def shape(self) -> tuple[int, ...]:
        """Empty for a scalar."""
        return self.type.shape

    @property
    def is_uniform(self) -> bool:
        """Whether one lane stands for all elements."""
        return self.register.size == 1

    def reshaped(self, shape: Sequence[int]) -> "Value":
        """The same lanes. A uniform value takes any shape."""
        return Value(self.register, replace(self.type, shape=tuple(shape)))


@dataclass
class Instruction:
    """csrc/triton/program.h describes the fields."""

    name: str
    type: str
    result: Register | None
    operands: list[Register]
    numbers: list[int]
    text: str
    place: str


def lane_of(number: float) -> int:
    """The bits of a double."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


class Assembly:
    """A program under construction."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.place = ""  # given to the instructions that follow

    def emit(
        self,
        name: str,
        result: Value | None,
        operands: Iterable[Value] = (),
        numbers: Iterable[int] = (),
        *,
        element: str | None = None,
        text: str = "",
    ) -> Instruction:
        """Append an instruction. Its type is `element`, or else the result's."""
        registers = [operand.register for operand in operands]
        if result and name not in ("load", "atomic"):
            result.register.sources.update(registers)
        element = element or (result.type if result else INTEGER).element
        target = result.register if result else None
        instruction = Instruction(name, element, target, registers, list(numbers), text, self.place)
        self.instructions.append(instruction)
        return instruction

    def new(self, kind: Type) -> Value:
        """A block with a lane for each element."""
        return Value(Register(math.prod(kind.shape)), kind)

    def map(self, name: str, kind: Type, *operands: Value, element: str | None = None) -> Value:
        """An elementwise operation. Its shape is that of the largest operand."""
        shape = max(
            (operand.shape for operand in operands), key=lambda it: (math.prod(it), len(it))
        )
        size = max(operand.register.size for operand in operands)
        result = Value(Register(size), replace(kind, shape=shape))
        self.emit(name, result, operands, element=element)
        return result

    def constant(self, number: float, kind: Type = INTEGER) -> Value:
        """A uniform value."""
        result = Value(Register(1), kind)
        self.emit(
            "constant", result, numbers=[lane_of(number) if kind.is_floating else int(number)]
        )
        return result

    def count_from(self, start: int, kind: Type) -> Value:
        """Consecutive integers."""
        self.emit("constant", result := self.new(kind), numbers=[start])
        return result

    def copied(self, value: Value) -> Value:
        """A new block with a lane for each element, which may be written to."""
        self.emit("move", result := self.new(value.type), [value])
        return result

    def label(self) -> int:
        """Where the next instruction will be, for a jump."""
        return len(self.instructions)

    def written_through(self) -> set[Register]:
        """Every register that a pointer which is stored to may come from."""
        found: set[Register] = set()
        rest = [it.operands[0] for it in self.instructions if it.name in ("store", "atomic")]
        while rest:
            if (register := rest.pop()) not in found:
                found.add(register)
                rest.extend(register.sources)
        return found

    def _lifetimes(self, parameters: Sequence[Register]) -> dict[Register, list[int]]:
        """The first and last instruction at which each register must be kept."""
        spans = {register: [-1, -1] for register in parameters}
        for index, it in enumerate(self.instructions):
            for register in filter(None, (it.result, *it.operands)):
                spans.setdefault(register, [index, index])[1] = index
        for end, it in enumerate(self.instructions):
            if it.name == "jump" and (start := it.numbers[0]) <= end:
                for span in spans.values():
                    if span[0] < start <= span[1]:
                        span[1] = max(span[1], end)
        return spans

    def _place_registers(self, parameters: Sequence[Register]) -> int:
        """Lanes are used again, so that a kernel stays in the cache. Returns their number."""
        spans = self._lifetimes(parameters)
        events = [(first, 0, it) for it, (first, _) in spans.items()]
        events += [(last, 1, it) for it, (_, last) in spans.items()]
        free: dict[int, list[int]] = defaultdict(list)
        lanes = 0
        for _, ends, register in sorted(events, key=lambda event: event[:2]):
            if ends:
                free[register.size].append(register.offset)
            elif free[register.size]:
                register.offset = free[register.size].pop()
            else:
                register.offset, lanes = lanes, lanes + register.size
        return lanes

    def finish(self, name: str, parameters: Sequence[tuple[str, Value]]) -> dict[str, Any]:
        """The program, as plain data for `_C.load_triton_program`."""
        lanes = self._place_registers([value.register for _, value in parameters])
        written = self.written_through()

        def place(register: Register | None) -> list[int]:
            return [register.offset, register.size] if register else [0, 0]

        return {
            "name": name,
            "lanes": lanes,
            "is_ordered": any(it.name in ("atomic", "print") for it in self.instructions),
            "parameters": [
                {
                    "name": parameter,
                    "element": it.type.element,
                    "offset": it.register.offset,
                    "element_bytes": -(-it.type.pointee.bits // 8) if it.type.pointee else 0,
                    "is_written": it.register in written,
                }
                for parameter, it in parameters
            ],
            "instructions": [
                [
                    it.name,
                    it.type,
                    place(it.result),
                    list(map(place, it.operands)),
                    it.numbers,
                    it.text,
                    it.place,
                ]
                for it in self.instructions
            ],
        }
