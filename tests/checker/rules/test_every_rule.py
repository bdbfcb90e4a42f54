"""What holds for each file in rules/."""

import re

import pytest
import torch

from softnpu.checker import events
from softnpu.checker.rule import Rule
from softnpu.checker.rules import all_rules
from tests.torch_features import LATER_OPERATORS

RULES = all_rules().values()


@pytest.mark.parametrize("rule", RULES, ids=list(all_rules()))
def test_it_explains_itself_and_asks_for_real_operators(rule):
    assert re.fullmatch(r".+\n\nWhy: .+\n\nFix: .+", rule.explanation, re.DOTALL)
    assert rule.call_checks or rule.event_handlers
    for operator in (
        {name for check in rule.call_checks for name in check.operators} - {"*"} - LATER_OPERATORS
    ):
        assert torch._C._jit_get_schemas_for_operator(operator), operator


def test_each_event_has_one_rule():
    handled = [event.__name__ for rule in RULES for event in rule.event_handlers]
    defined = {event.__name__ for event in events.Event.__subclasses__()}
    assert sorted(handled) == sorted(defined - {"FaultyCall"})


def test_a_malformed_declaration_is_refused():
    with pytest.raises(ValueError, match="must be one of error, warning, note"):
        Rule("slow", "fatal", "")
    with pytest.raises(TypeError, match="must be lists of names"):
        Rule("slow", "warning", "").checks("aten::sort", values="dim")
