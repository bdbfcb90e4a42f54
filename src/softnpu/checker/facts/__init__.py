"""What is known about the chips. README.md, beside the tables, describes them."""

import csv
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from types import CodeType
from typing import Any

_LIMIT_TABLES = ("general_limits.tsv", "aten_limits.tsv", "fused_limits.tsv")
_ABOUT_SHAPES = {
    "shape",
    "dim",
    "numel",
    "contiguous",
    "head_width",
    "sequence_length",
    "batch_size",
}


@dataclass(frozen=True)
class Tensor:
    """What a fact may know about a tensor."""

    shape: tuple[int, ...]
    dtype: str
    device: str = "npu"
    layout: str = "strided"
    contiguous: bool = True

    @property
    def dim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def _size_along(axis: str, tensor: Tensor, layout: str) -> int | None:
    axes = layout.partition("_")[0]
    return tensor.shape[axes.index(axis)] if axis in axes else None


def _head_width(tensor: Tensor, layout: str, heads: int) -> int:
    return tensor.shape[-1] // (heads if layout.partition("_")[0].endswith("H") else 1)


_FUNCTIONS = {function.__name__: function for function in (len, min, max, any, all, sum, abs)} | {
    "head_width": _head_width,
    "sequence_length": functools.partial(_size_along, "S"),
    "batch_size": functools.partial(_size_along, "B"),
}


@functools.cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<fact>", "eval")


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _scope(operator: str, arguments: Mapping[str, Any], is_outermost: bool) -> dict[str, Any]:
    given = {
        "operator": operator,
        "tensors": device_tensors(arguments),
        "is_outermost": is_outermost,
    }
    return {"__builtins__": _FUNCTIONS, **arguments, **given}


def device_tensors(arguments: Mapping[str, Any]) -> tuple[Tensor, ...]:
    return tuple(
        item
        for value in arguments.values()
        for item in (value if isinstance(value, tuple) else (value,))
        if isinstance(item, Tensor) and item.device == "npu"
    )


@dataclass(frozen=True)
class Limit:
    """A row of a table of limits."""

    rule: str
    chips: tuple[str, ...]
    operators: tuple[str, ...]
    when: str
    message: str
    mend: str
    source: str

    @property
    def _message_code(self) -> CodeType:
        return _compiled(f'f"""{self.message} """[:-1]')

    def names(self) -> set[str]:
        """The arguments, attributes and functions that it mentions."""
        return _names_in(_compiled(self.when)) | _names_in(self._message_code)

    def reads_shapes(self) -> bool:
        return not self.names().isdisjoint(_ABOUT_SHAPES)

    def explain(
        self, operator: str, arguments: Mapping[str, Any], is_outermost: bool = True
    ) -> str:
        return str(eval(self._message_code, _scope(operator, arguments, is_outermost)))

    def _is_broken_in(self, scope: dict[str, Any]) -> bool:
        try:
            return bool(eval(_compiled(self.when), scope))
        except (ArithmeticError, AttributeError, LookupError, NameError, TypeError):
            return False  # another overload, or a malformed call that the operator will refuse


@dataclass(frozen=True)
class Verified:
    """The dtypes for which Huawei has verified an operator."""

    chips: tuple[str, ...]
    dtypes: tuple[str, ...]
    source: str


def _rows(table: str) -> Iterator[dict[str, str]]:
    text = resources.files(__name__).joinpath(table).read_text(encoding="utf-8")
    return csv.DictReader(text.splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE)


@functools.cache
def limits() -> tuple[Limit, ...]:
    return tuple(
        Limit(
            row["rule"],
            tuple(row["chips"].split()),
            tuple(row["operators"].split()),
            *(row[column] for column in ("when", "message", "mend", "source")),
        )
        for table in _LIMIT_TABLES
        for row in _rows(table)
    )


@functools.cache
def limits_on(operator: str) -> tuple[Limit, ...]:
    """For any chip."""
    return tuple(limit for limit in limits() if operator in limit.operators)


@functools.cache
def verified_dtypes() -> dict[str, Verified]:
    return {
        row["operator"]: Verified(
            tuple(row["chips"].split()), tuple(row["dtypes"].split()), row["source"]
        )
        for row in _rows("verified_dtypes.tsv")
    }


@functools.cache
def device_kernels() -> frozenset[str]:
    """The ATen overloads for which upstream has a kernel, such as `aten::add.Tensor`."""
    return frozenset(f"aten::{row['overload']}" for row in _rows("device_kernels.tsv"))


@dataclass(frozen=True)
class Family:
    name: str
    soc_versions: range
    example: str  # the chip that the family's name stands for
    max_rank: int | None
    has_bfloat16: bool


@functools.cache
def families() -> tuple[Family, ...]:
    return tuple(
        Family(
            row["family"],
            range(int(row["first_soc"]), int(row["last_soc"]) + 1),
            row["example"],
            int(row["max_rank"]) if row["max_rank"] else None,
            row["bfloat16"] == "yes",
        )
        for row in _rows("families.tsv")
    )


@dataclass(frozen=True)
class Facts:
    """What is known about one family of chips."""

    family: str

    def broken_by(
        self, operator: str, arguments: Mapping[str, Any], is_outermost: bool = True
    ) -> list[Limit]:
        scope = _scope(operator, arguments, is_outermost)
        return [
            limit
            for limit in limits_on(operator)
            if limit.chips == ("all",) or self.family in limit.chips
            if limit._is_broken_in(scope)
        ]

    def verified(self, operator: str) -> Verified | None:
        found = verified_dtypes().get(operator)
        return found if found and self.family in found.chips else None
