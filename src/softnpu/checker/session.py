"""Runs the checker in this process, and answers the questions of csrc/check/."""

import atexit
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from softnpu import _C
from softnpu._check_notice import VARIABLE
from softnpu.checker import facts, journal, program, support, switches, wording
from softnpu.checker.findings import SEVERITIES, Finding, Remark
from softnpu.checker.settings import Machine, default_machine

_running: list["Session"] = []  # only the last gets findings
# By their hashes, and for the whole process, since a thread may report one as a session ends.
_verdicts: dict[int, support.Verdict] = {}


def variable_for(machine: Machine, path: str) -> str:
    return json.dumps({"machine": dataclasses.asdict(machine), "journal": path, "set": _chosen()})


def _chosen() -> list[str | None]:
    return [os.environ.get(name) for name in ("SOFTNPU_CHIP", "SOFTNPU_MEMORY")]


def _inherited(given: Mapping[str, Any]) -> Machine:
    """The parent's machine, unless this process was started with variables of its own."""
    machine = Machine(**given["machine"])
    if _chosen() == given["set"]:
        return machine
    return default_machine(machine.chip if _chosen()[0] == given["set"][0] else None)


def running_machine() -> Machine | None:
    return _running[-1].machine if _running and _running[-1].journal else None


def running_journal() -> str | None:
    return _running[-1].journal if _running else None


class Session:
    """Without a journal, it only serves upstream's switches."""

    describe = staticmethod(support.describe)
    owner_of = staticmethod(program.owner_of)

    def __init__(self, machine: Machine, journal: str | None) -> None:
        self.machine = machine
        self.journal = journal
        self._judge = support.Judge(machine.family, machine.chip)
        self._outer_variable: str | None = None

    def start(self) -> None:
        _watch_the_process()
        if _running:
            _C.flush_checker()
        _running.append(self)
        if self.journal:
            journal.write_start(self.journal)
            self._outer_variable = os.environ.get(VARIABLE)
            os.environ[VARIABLE] = variable_for(self.machine, self.journal)
        self._take_over()

    def stop(self) -> None:
        if self not in _running:
            return
        _C.flush_checker()
        _running.remove(self)
        if self._outer_variable is not None:
            os.environ[VARIABLE] = self._outer_variable
        elif self.journal:
            os.environ.pop(VARIABLE, None)
        if _running:
            _C.settle_checker()
            _running[-1]._take_over()
        else:
            _C.stop_checker()

    def _take_over(self) -> None:
        family = self._judge.family
        _C.start_checker(self, self.machine.chip, self.machine.memory, family.max_rank)

    @staticmethod
    def tensor(shape: list[int], *rest: Any) -> facts.Tensor:
        return facts.Tensor(tuple(shape), *rest)

    def catches_out_of_memory(self) -> bool:
        return self.journal is not None and program.catches_out_of_memory()

    def judge(
        self, name: str, overload: str, arguments: Mapping[str, Any], *flags: bool
    ) -> list[int]:
        verdicts = self._judge.verdicts(name, overload, arguments, *flags)
        _verdicts.update({hash(verdict): verdict for verdict in verdicts})
        return [hash(verdict) for verdict in verdicts]

    def report(
        self, kind: str, count: int, action: Any, earlier: list[Any], detail: Any
    ) -> Exception | None:
        finding = dataclasses.replace(self._word(kind, [action, *earlier], detail), count=count)
        # A free is no fault until the memory is used again; only upstream's sanitizer says so.
        if self.journal and kind != "unrecorded":
            _flush_when_worker_ends(os.getpid())
            journal.write_finding(self.journal, *_after_comments(finding))
        return switches.answer(kind, finding)

    def report_peak(self, device: int, size: int) -> None:
        _flush_when_worker_ends(os.getpid())
        for session in _running:
            if session.journal:
                journal.write_peak(session.journal, device, size)

    def _word(self, kind: str, native_actions: list[Any], detail: Any) -> Finding:
        actions = [wording.Action.from_native(fields) for fields in native_actions]
        match kind:
            case "fact":
                return wording.fact(actions[0], _verdicts[detail])
            case "rank":
                return wording.rank(actions[0], detail, self._judge.family.max_rank)
            case "shortage":
                return wording.shortage(actions[0], *detail)
        finding: Finding = getattr(wording, kind)(*actions)
        return finding


def _after_comments(finding: Finding) -> tuple[Finding, bool]:
    """The finding, with a remark on each misspelt rule, and whether it is silenced."""
    is_pair = finding.rule in ("stream-race", "unsynced-copy")
    lines = [finding.place, finding.library]
    lines += [line for it in finding.remarks if is_pair for line in (it.line, it.library)]
    names = {name: line for line in lines for name in sorted(program.silenced_at(line))}
    misspelt = tuple(
        Remark(f"the comment names {name!r}, which is no rule", line)
        for name, line in names.items()
        if name and name.partition(":")[0] not in SEVERITIES
    )
    is_silenced = "" in names or not finding.names.isdisjoint(names)
    return dataclasses.replace(finding, remarks=finding.remarks + misspelt), is_silenced


def _flush() -> None:
    if _running:
        _C.flush_checker()


def _stop_all() -> None:
    while _running:
        _running[-1].stop()


@functools.cache
def _watch_the_process() -> None:
    atexit.register(_stop_all)
    # Or the child would report the parent's counts again, and answer for the parent's copies.
    os.register_at_fork(before=_flush, after_in_child=_C.settle_checker)


@functools.cache
def _flush_when_worker_ends(process: int) -> None:
    """A forked worker of multiprocessing's ends without running atexit's functions."""
    if (util := sys.modules.get("multiprocessing.util")) is not None:
        util.Finalize(None, _flush, exitpriority=0)


def start_from_environment(posted: str | None) -> None:
    """`posted` stands in for the variable, where the environment was cleared."""
    if switches.any_is_on():
        _C.allow_refusals()
    if text := posted or os.environ.get(VARIABLE):
        try:
            given = json.loads(text)
            path = given["journal"]
        except (LookupError, TypeError, ValueError):
            raise ValueError(
                f"{VARIABLE} is for softnpu's own use. Unset it, and run `softnpu check`."
            ) from None
        is_cleared = posted and not any(_chosen())
        Session(Machine(**given["machine"]) if is_cleared else _inherited(given), path).start()
    elif switches.any_is_on():
        Session(default_machine(), None).start()
