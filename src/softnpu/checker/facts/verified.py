"""The dtypes that Huawei has tested, for each operator."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from softnpu.checker.facts.tables import rows


@dataclass(frozen=True)
class Verified:
    """A row of verified_dtypes.tsv."""

    chips: tuple[str, ...]  # families
    dtypes: tuple[str, ...]
    source: str  # the APIs whose pages list them


@functools.cache
def verified_dtypes() -> Mapping[str, Verified]:
    """The rows by their operators, such as "aten::abs"."""
    return {
        row["operator"]: Verified(
            tuple(row["chips"].split()), tuple(row["dtypes"].split()), row["source"]
        )
        for row in rows("verified_dtypes.tsv")
    }
