"""The machine that a program is checked against, and how its child processes learn of it."""

import dataclasses
import json
import os
from dataclasses import dataclass

from softnpu import chips
from softnpu.checker.notice import VARIABLE


@dataclass(frozen=True)
class Machine:
    """A chip, by its full name, and the memory of each device in bytes."""

    chip: str
    memory: int


def default_machine(chip: str | None = None, memory: str | int | None = None) -> Machine:
    """Fill in what is not given from the environment. The device must be loaded."""
    from softnpu import _C

    found = chips.named(_C.chip_from_environment() if chip is None else chip)
    if memory is not None:
        return Machine(found.name, _C.size_in_bytes("the memory", str(memory)))
    return Machine(found.name, _C.memory_from_environment() or found.memory_bytes)


def _variables() -> dict[str, str | None]:
    return {name: os.environ.get(name) for name in ("SOFTNPU_CHIP", "SOFTNPU_MEMORY")}


def notice_for_children(machine: Machine, journal: str) -> str:
    """The value of SOFTNPU_CHECK that makes a process join this check."""
    fields = {"machine": dataclasses.asdict(machine), "journal": journal, "variables": _variables()}
    return json.dumps(fields)


def read_notice(notice: str, *, was_cleared: bool) -> tuple[Machine, str]:
    """The machine and the journal. A child that was given variables of its own follows those.

    `was_cleared` says that the environment was emptied, so that a missing variable is no choice.
    """
    try:
        given = json.loads(notice)
        machine, journal, parents = (
            Machine(**given["machine"]),
            given["journal"],
            given["variables"],
        )
    except (LookupError, TypeError, ValueError):
        raise ValueError(
            f"{VARIABLE} is for softnpu's own use. Unset it, and run `softnpu check`."
        ) from None
    own = _variables()
    if own == parents or (was_cleared and not any(own.values())):
        return machine, journal
    has_same_chip = own["SOFTNPU_CHIP"] == parents["SOFTNPU_CHIP"]
    return default_machine(machine.chip if has_same_chip else None), journal
