"""One file for each rule. A file defines `RULE`, and is found by being in this folder."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from softnpu.checker.findings import SEVERITIES
from softnpu.checker.rule import Rule


def _rule_in(module: str) -> Rule:
    rule = vars(importlib.import_module(f"{__name__}.{module}")).get("RULE")
    name = module.replace("_", "-")
    if not isinstance(rule, Rule) or rule.name != name:
        raise ImportError(f"rules/{module}.py must define RULE = Rule({name!r}, ...)")
    return rule


@functools.cache
def all_rules() -> Mapping[str, Rule]:
    """Every rule by its name: errors, then warnings, then notes."""
    rules = [_rule_in(module.name) for module in pkgutil.iter_modules(__path__)]
    rules.sort(key=lambda rule: (SEVERITIES.index(rule.severity), rule.name))
    return {rule.name: rule for rule in rules}
