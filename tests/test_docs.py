"""The manual says what the code does."""

import pytest

from docs.generate import BLOCK, DOCS, regenerated

GENERATED = [file for file in sorted(DOCS.glob("*.md")) if BLOCK.search(file.read_text())]


@pytest.mark.parametrize("file", GENERATED, ids=lambda file: file.name)
def test_generated_tables_are_current(file):
    assert file.read_text() == regenerated(file.read_text()), "run `make docs`"
