"""docs/operators.md agrees with the rows that test_fused.py runs."""

import re
from collections import defaultdict
from pathlib import Path

import torch
from table import all_operators

from torch_npu._operators import find_operators

PAGE = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
# docs/compatibility.md has these.
FORMAT_OPERATORS = {"empty_with_format", "get_npu_format", "npu_format_cast", "npu_format_cast_"}


def documented():
    rows = [line.split("|")[1:6] for line in PAGE.splitlines() if line.startswith("| `")]
    names = [row[0].strip(" `") for row in rows]
    assert len(set(names)) == len(names)
    columns = [[set(re.findall(r"\w+", cell)) for cell in row[1:]] for row in rows]
    return dict(zip(names, columns, strict=True))


def test_every_operator_is_listed():
    assert set(documented()) == set(find_operators()) - FORMAT_OPERATORS


def test_the_columns_are_what_is_tested():
    tested = defaultdict(lambda: [set(), set(), set(), set()])
    for op in all_operators():
        dtypes = [DTYPE_NAMES.get(dtype, str(dtype).removeprefix("torch.")) for dtype in op.dtypes]
        facts = (dtypes, op.gradients, op.refused, op.hints)
        for column, names in zip(tested[op.name.partition(".")[0]], facts, strict=True):
            column.update(names)
    assert documented() == tested
