"""Reads Triton's IR from MLIR's generic form, in which every operation has the same syntax."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_STRING = r'"(?:[^"\\]|\\.)*"'
_OPERATION = re.compile(
    r'(?:(?P<result>%[^ :]+)(?::(?P<count>\d+))? = )?"(?P<name>[\w.]+)"\((?P<operands>[^)]*)\)'
    r"(?:\[(?P<successors>[^\]]*)\])?(?P<rest>.*)"
)
_RESULT_TYPES = re.compile(r".*\) -> \(?(.*?)\)? loc\((#\w+|unknown)\)$")
_ARGUMENT = re.compile(rf"(%[^ :]+): (.+?) loc\((?:{_STRING}|[^%])*")


@dataclass(frozen=True)
class Type:
    """A number, a pointer, or a block of either."""

    element: str  # as MLIR names it, and "i64" for a pointer
    shape: tuple[int, ...] = ()
    pointee: "Type | None" = None  # has a shape for a block pointer or a descriptor

    @property
    def bits(self) -> int:
        """The width of an element."""
        return int(re.findall(r"\d+", self.element)[0])

    @property
    def is_floating(self) -> bool:
        """Whether the elements are."""
        return not self.element.startswith("i")


def parse_type(text: str) -> Type:
    """From text such as `tensor<8x!tt.ptr<f32>>`."""
    if text.startswith("tensor<"):
        text = text[len("tensor<") : -1]
    sizes, rest = re.findall(r"^((?:\d+x)*)(.*)", text)[0]
    shape = tuple(map(int, sizes.split("x")[:-1]))
    if pointer := re.fullmatch(r"!tt\.(?:ptr|tensordesc)<(.*?)(?:, \d+)?>", rest):
        return Type("i64", shape, parse_type(pointer[1]))
    return Type(rest.lstrip("su"), shape)


@dataclass
class Block:
    """Operations, of which the last says where control goes."""

    arguments: list[tuple[str, Type]] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)


Region = dict[str, Block]  # by label; the first is the entry


@dataclass
class Operation:
    """Operands and results are the names of values."""

    name: str
    operands: list[str]
    results: list[str]
    successors: list[str]
    attributes: str
    regions: list[Region] = field(default_factory=list)
    types: list[Type] = field(default_factory=list)
    place: str = ""  # file and line

    def attribute(self, name: str) -> str | None:
        """Its text, without its type."""
        value = rf"@?{_STRING}|array<[^>]*>|[^ ,}}]+"
        found = re.search(rf"[{{ ]{name} = ({value})", self.attributes)
        return found[1] if found else None

    def integers(self, name: str) -> list[int]:
        """Those of an array, or the one of a number. None if the attribute is absent."""
        text = (self.attribute(name) or "").rpartition(":")[2]
        return [int(it) for it in re.findall(r"(?<!\w)-?\d+", text)]

    def text(self, name: str) -> str:
        """A string or a symbol."""
        return _unquote((self.attribute(name) or "").removeprefix("@"))


def _unquote(text: str) -> str:
    """MLIR writes a byte that is not plain as a backslash and two hexadecimal digits."""
    escaped = text.removeprefix('"').removesuffix('"').encode()
    return os.fsdecode(
        re.sub(
            rb"\\(\\|\w\w)",
            lambda it: it[1] if it[1] == b"\\" else bytes([int(it[1], 16)]),
            escaped,
        )
    )


def _names(text: str | None) -> list[str]:
    return text.split(", ") if text else []


class _Reader:
    def __init__(self, text: str) -> None:
        self.locations = dict(re.findall(r"^(#\w+) = loc\((.*)\)$", text, re.MULTILINE))
        self.lines: Iterator[str] = (
            line.strip() for line in text.splitlines() if line and not line.startswith("#")
        )

    def place(self, location: str) -> str:
        text = self.locations.get(location, "")
        if found := re.match(rf"({_STRING}):(\d+)", text):
            return f"{_unquote(found[1])}:{found[2]}"
        inner = re.search(r"#\w+", text)
        return self.place(inner[0]) if inner else ""

    def operation(self, line: str) -> Operation:
        parts = _OPERATION.fullmatch(line)
        if parts is None:
            raise NotImplementedError(f"Triton on npu cannot read this line of IR: {line}")
        results = _names(parts["result"])
        if parts["count"]:
            results = [f"{results[0]}#{index}" for index in range(int(parts["count"]))]
        operands, successors = _names(parts["operands"]), _names(parts["successors"])
        operation = Operation(parts["name"], operands, results, successors, parts["rest"])
        while line.endswith("{"):
            region, line = self.region()
            operation.regions.append(region)
        types, location = _RESULT_TYPES.findall(line)[0]
        operation.types = [parse_type(it) for it in re.split(r", (?!\d)", types) if it]
        operation.place = self.place(location)
        return operation

    def region(self) -> tuple[Region, str]:
        """Also returns the line that ends it."""
        blocks: Region = {}
        label = "^bb0"
        while not (line := next(self.lines)).startswith("}"):
            if line.startswith("^"):
                label = re.split("[(:]", line)[0]
                blocks[label] = Block(
                    [(it, parse_type(kind)) for it, kind in _ARGUMENT.findall(line)]
                )
            else:
                blocks.setdefault(label, Block()).operations.append(self.operation(line))
        return blocks, line


def parse_functions(text: str) -> dict[str, Operation]:
    """A module's functions by name, with the kernel first."""
    reader = _Reader(text)
    [block] = reader.operation(next(reader.lines)).regions[0].values()
    return {function.text("sym_name"): function for function in block.operations}
