"""A dtype that Huawei's tables omit for an operator. They understate what works.

Why: Huawei lists the dtypes that it has tested. The chip may refuse another, though often it does
not.

Fix: None is needed, unless the chip does refuse the call. Then cast to a dtype in the list.
"""

from softnpu.checker.calls import Call
from softnpu.checker.facts.verified import verified_dtypes
from softnpu.checker.rule import Problem, Rule

RULE = Rule("unverified", "note", __doc__)


@RULE.checks()
def _check(call: Call) -> Problem | None:
    verified, first = verified_dtypes().get(call.operator), call.arguments.first
    if not call.is_outermost or verified is None or call.chip.family.name not in verified.chips:
        return None
    if first is None or first.device != "npu" or first.dtype in verified.dtypes:
        return None
    return Problem(
        f"{call.operator}: Huawei lists {', '.join(verified.dtypes)}, but not {first.dtype}",
        fix="nothing, unless the chip does refuse it: the lists understate its support",
        source=f"Huawei's TorchNPU documentation of {verified.source}",
        topic=f"{call.operator} {first.dtype}",
        is_per_line=False,
    )
