"""Reads the tables in this folder."""

import csv
from collections.abc import Iterator
from pathlib import Path


def rows(table: str) -> Iterator[dict[str, str]]:
    """Each row of a tab-separated file, by the names in its header."""
    text = Path(__file__).with_name(table).read_text(encoding="utf-8")
    return csv.DictReader(text.splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE)
