"""The comments that silence findings: `# softnpu: ignore[rule]`."""

import dataclasses
import functools
import linecache
import re
import tokenize

from softnpu.checker.findings import Finding, Line, Remark
from softnpu.checker.rules import all_rules

_IGNORE = re.compile(r"#\s*softnpu:\s*ignore(?:\s*\[([^]]*)\]|(?!\w|\s*\[))")


@functools.lru_cache(maxsize=256)
def _ignored_by_line(file: str) -> dict[int, set[str]]:
    """A comment holds for all lines of its statement. An empty name stands for every rule."""
    ignored: dict[int, set[str]] = {}
    rules: set[str] = set()
    first = None
    try:
        for token in tokenize.generate_tokens(
            functools.partial(next, iter(linecache.getlines(file)), "")
        ):
            if token.type == tokenize.NEWLINE:
                if rules and first is not None:
                    ignored |= dict.fromkeys(range(first, token.start[0] + 1), rules)
                rules, first = set(), None
            elif token.type == tokenize.COMMENT:
                if first is not None and (match := _IGNORE.search(token.string)):
                    rules |= {name.strip() for name in (match[1] or "").split(",")}
            elif first is None and token.string.strip():
                first = token.start[0]
    except (SyntaxError, tokenize.TokenError):
        pass  # the file was edited while it ran
    return ignored


def _names_ignored_at(finding: Finding) -> dict[str, Line]:
    lines = [finding.place, finding.library]
    if all_rules()[finding.rule].blames_both_lines:
        lines += [line for it in finding.remarks for line in (it.line, it.library)]
    return {
        name: line
        for line in lines
        for name in sorted(_ignored_by_line(line.file).get(line.number, ()))
    }


def is_silenced(finding: Finding) -> bool:
    """Whether a comment at one of its lines names it, or names no rule at all."""
    return not ({""} | finding.names).isdisjoint(_names_ignored_at(finding))


def with_misspellings(finding: Finding) -> Finding:
    """Add a remark for each name, in the comments at its lines, that is no rule."""
    misspelt = tuple(
        Remark(f"the comment names {name!r}, which is no rule", line)
        for name, line in _names_ignored_at(finding).items()
        if name and name.partition(":")[0] not in all_rules()
    )
    return dataclasses.replace(finding, remarks=finding.remarks + misspelt)
