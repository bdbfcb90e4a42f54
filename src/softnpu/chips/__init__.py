"""The chips that softnpu can present. `softnpu._C` reads this table when it is imported."""

from softnpu.chips.table import CHIPS, Chip, Family

__all__ = ["CHIPS", "DEFAULT", "Chip", "Family", "named"]

# An alias comes last and wins: the chip that is sold as a 910B is not the SoC named Ascend910B.
_BY_NAME = (
    {chip.name.lower(): chip for chip in CHIPS}
    | {chip.name.lower().removeprefix("ascend"): chip for chip in CHIPS}
    | {alias.lower(): chip for chip in CHIPS for alias in chip.aliases}
)


def named(name: str) -> Chip:
    """Find a chip by an alias, or by its name with or without "Ascend", in either case."""
    if (chip := _BY_NAME.get(name.lower())) is None:
        names = ", ".join(it.name for it in CHIPS)
        raise ValueError(f"unknown chip {name!r}; use A2, A3, 310P or one of: {names}")
    return chip


DEFAULT = named("A2")
