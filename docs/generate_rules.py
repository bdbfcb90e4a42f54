"""The table of rules in checker.md, from the rules' own files."""

from softnpu.checker.rules import all_rules


def rules_table() -> str:
    """A Markdown table with a row for each rule, which links to the rule's file."""
    lines = ["| Rule | Severity | Finds |", "|---|---|---|"]
    for rule in all_rules().values():
        file = f"../src/softnpu/checker/rules/{rule.name.replace('-', '_')}.py"
        finds = rule.finds.replace("|", r"\|")
        lines.append(f"| [`{rule.name}`]({file}) | {rule.severity} | {finds} |")
    return "\n".join(lines)
