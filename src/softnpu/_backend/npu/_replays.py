"""Replays that wait for the host.

On the chip, a replay stalls at a captured wait for an ExternalEvent, and programs use that time to
update the calls after it. Here `replay()` returns at that point, and recording the event runs the
rest.
"""

from collections.abc import Callable, Iterator

import torch

import softnpu._C as _C

# Runs before a segment, and returns the signal that it has to wait for, if any.
Gate = Callable[[], "Signal | None"]

_captured_gates: list[dict[int, Gate]] = []
_waiting: dict[_C.Graph, tuple["Signal", Iterator["Signal"]]] = {}


class Signal:
    """The state of an ExternalEvent."""

    is_set = False

    def set(self) -> None:
        """Raise the signal, and go on with every replay that waits for it."""
        self.is_set = True
        for steps, (signal, rest) in list(_waiting.items()):
            if signal is self and _waiting.pop(steps, None) is not None:
                _advance(steps, rest)

    def clear(self) -> None:
        """Lower the signal, so that the next replay waits again."""
        self.is_set = False

    def check(self) -> "Signal | None":
        """A gate that is open while the signal is raised."""
        return None if self.is_set else self

    def take(self) -> "Signal | None":
        """A gate that lets one replay through for each `set`."""
        missing = self.check()
        self.clear()
        return missing


def start_listening(gates: dict[int, Gate]) -> None:
    """Collect in `gates`, by segment, those that the capture under way meets."""
    _captured_gates.append(gates)


def stop_listening() -> None:
    """Let go of the gates of a capture that has ended."""
    _captured_gates.clear()


def run_or_capture(gate: Gate) -> None:
    """Outside a capture nothing can wait, since the host is the one that would have to."""
    if _C.is_capturing():
        segment = _C.cut_segment()
        _captured_gates[0][segment] = gate
    else:
        gate()


def replay(steps: _C.Graph, segments: int, gates: dict[int, Gate]) -> None:
    """Run the segments on the current stream, up to the first gate that is shut."""
    stream = torch._C._accelerator_getStream(_C.current_device())

    def run() -> Iterator[Signal]:
        for segment in range(segments):
            while segment in gates and (signal := gates[segment]()):
                yield signal
            with stream:  # whichever is current when a paused replay goes on
                steps.run_segment(segment)

    if steps in _waiting:
        _refuse("Another replay")
    steps.start_replay()
    _advance(steps, run())


def abandon(steps: _C.Graph) -> None:
    """Drop the rest of a replay of `steps`, if one waits."""
    _waiting.pop(steps, None)


def check_none_waits() -> None:
    """Raise where the chip would hang: the host waits for a replay that waits for the host."""
    if _waiting:
        _refuse("synchronize()")


def _advance(steps: _C.Graph, rest: Iterator[Signal]) -> None:
    if signal := next(rest, None):
        _waiting[steps] = signal, rest


def _refuse(what: str) -> None:
    raise RuntimeError(
        f"{what} cannot go ahead: a replay still waits for NPUGraph.update(), or for an "
        "ExternalEvent to be recorded."
    )
