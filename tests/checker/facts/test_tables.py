"""A misspelt name would make a row silently false."""

import torch

from softnpu.checker.facts.limits import TABLES, limits_in
from softnpu.checker.facts.verified import verified_dtypes
from softnpu.checker.rules import all_rules
from softnpu.chips import CHIPS
from tests.torch_features import LATER_OPERATORS


def test_every_fact_names_real_operators_chips_and_a_source():
    known = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    families = {chip.family.name for chip in CHIPS} | {"all"}
    for limit in limits_in(*TABLES):
        assert set(limit.operators) <= known | LATER_OPERATORS, limit
        assert set(limit.chips) <= families, limit
        assert limit.fix and limit.source
    assert verified_dtypes().keys() <= known | LATER_OPERATORS


def test_every_limit_is_a_check_of_its_rule():
    for limit in limits_in(*TABLES):
        assert limit.check in [it.function for it in all_rules()[limit.rule].call_checks], limit
