"""The tables of limits. Each row is a check of one rule, written as a Python expression."""

import functools
from dataclasses import dataclass
from types import CodeType
from typing import Any

from softnpu.checker.calls import Call, Tensor
from softnpu.checker.facts.tables import rows
from softnpu.checker.rule import Problem, Rule

TABLES = ("general_limits.tsv", "aten_limits.tsv", "fused_limits.tsv")


def _size_along(axis: str, tensor: Tensor, layout: str) -> int | None:
    axes = layout.partition("_")[0]
    return tensor.shape[axes.index(axis)] if axis in axes else None


def _head_width(tensor: Tensor, layout: str, heads: int) -> int:
    return tensor.shape[-1] // (heads if layout.partition("_")[0].endswith("H") else 1)


_SHAPE_FUNCTIONS = {
    "head_width": _head_width,
    "sequence_length": functools.partial(_size_along, "S"),
    "batch_size": functools.partial(_size_along, "B"),
}
_FUNCTIONS = {it.__name__: it for it in (len, min, max, any, all, sum, abs)} | _SHAPE_FUNCTIONS
_ABOUT_SHAPES = {"shape", "dim", "numel", "contiguous", *_SHAPE_FUNCTIONS}


@functools.cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<fact>", "eval")


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


@dataclass(frozen=True)
class Limit:
    """A row of a table of limits."""

    rule: str
    chips: tuple[str, ...]  # families, or only "all"
    operators: tuple[str, ...]
    when: str
    message: str
    fix: str
    source: str

    @functools.cached_property
    def names(self) -> set[str]:
        """The arguments, attributes and functions that it mentions."""
        return _names_in(_compiled(self.when)) | _names_in(self._message_code)

    def check(self, call: Call) -> Problem | None:
        """Judge a call of one of its operators."""
        if self.chips != ("all",) and call.chip.family.name not in self.chips:
            return None
        scope = self._scope_for(call)
        try:
            if not eval(_compiled(self.when), scope):
                return None
        except (ArithmeticError, AttributeError, LookupError, NameError, TypeError):
            return None  # another overload, or a malformed call that the operator will refuse
        summary = f"{call.operator}: {eval(self._message_code, scope)}"
        return Problem(summary, self.fix, self.source, topic=self.message)

    @property
    def _message_code(self) -> CodeType:
        return _compiled(f'f"""{self.message} """[:-1]')

    def _scope_for(self, call: Call) -> dict[str, Any]:
        return {
            "__builtins__": _FUNCTIONS,
            **{name: call.arguments[name] for name in self.names if name in call.arguments},
            "operator": call.operator,
            "tensors": call.arguments.npu_tensors if "tensors" in self.names else (),
            "is_outermost": call.is_outermost,
        }


@functools.cache
def limits_in(*tables: str) -> tuple[Limit, ...]:
    """The rows of some of `TABLES`, in order."""
    return tuple(
        Limit(
            rule=row["rule"],
            chips=tuple(row["chips"].split()),
            operators=tuple(row["operators"].split()),
            when=row["when"],
            message=row["message"],
            fix=row["fix"],
            source=row["source"],
        )
        for table in tables
        for row in rows(table)
    )


def add_checks_to(rule: Rule) -> None:
    """Make each row that names this rule one of its checks."""
    for limit in limits_in(*TABLES):
        if limit.rule == rule.name:
            shapes = () if limit.names.isdisjoint(_ABOUT_SHAPES) else limit.names
            rule.checks(*limit.operators, values=limit.names, shapes=shapes)(limit.check)
