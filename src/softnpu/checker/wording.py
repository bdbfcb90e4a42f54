"""Puts what csrc/check/ finds into words. `Kind`, in finding.h there, says what each is given."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from softnpu.checker.findings import Finding, Line, Remark, format_size
from softnpu.checker.program import line_at
from softnpu.checker.support import Verdict

_STREAMS = "PyTorch's notes on CUDA streams, which torch_npu follows"
_COPIES = "Ascend/pytorch torch_npu/csrc/aten/ops/op_api/CopyKernelOpApi.cpp"
_ALLOCATOR = "Ascend/pytorch torch_npu/csrc/core/npu/NPUCachingAllocator.cpp"
_SYNCHRONIZE = "synchronize the copy's stream, or an event recorded after the copy, first"
_RECORD_STREAM = (
    "call tensor.record_stream(stream) for the stream that used it, or make the tensor's own "
    "stream wait for that one before the free"
)


@dataclass(frozen=True)
class Action:
    place: Line
    library: Line
    operator: str
    stream: tuple[int, int] | None  # the device and the stream's number; None for the host
    writes: bool

    @classmethod
    def from_native(cls, fields: tuple[Any, ...]) -> "Action":
        place, library, *rest = fields
        return cls(line_at(place), line_at(library), *rest)

    @property
    def site(self) -> str:
        """One line of a test may reach several faults of a library."""
        return f"{self.place} {self.library}"

    @property
    def verb(self) -> str:
        return "writes" if self.writes else "reads"

    @property
    def is_collective(self) -> bool:
        return self.stream is not None and self.stream[1] < 0

    @property
    def where(self) -> str:
        if self.stream is None:
            return "the host"
        device, number = self.stream
        if self.is_collective:
            return "the process group's stream"
        name = f"stream {number}" if number else "the default stream"
        return f"{name} of npu:{device}" if device else name

    def remark(self, text: str) -> Remark:
        return Remark(text, self.place, self.library)

    def finding(
        self,
        rule: str,
        summary: str,
        mend: str,
        source: str,
        *remarks: Remark,
        topic: object = None,
    ) -> Finding:
        """Without a topic, the repeats are those at the same line."""
        topic = str(self.site if topic is None else topic)
        return Finding(
            rule, self.operator, self.place, summary, mend, source, topic, remarks, self.library
        )


def fact(action: Action, verdict: Verdict) -> Finding:
    topic = f"{verdict.topic} {action.site}" if verdict.is_per_line else verdict.topic
    return action.finding(verdict.rule, verdict.summary, verdict.mend, verdict.source, topic=topic)


def rank(action: Action, dimensions: int, most: int | None) -> Finding:
    return action.finding(
        "rank",
        f"{action.operator} runs a kernel on {dimensions} dimensions, and the chip refuses more "
        f"than {most} (error EZ1001)",
        "merge axes that stay together with view() first, or work in two steps",
        "sgl-project/sglang#14159",
    )


def float64_cast(action: Action) -> Finding:
    return action.finding(
        "float64-cast",
        "this cast to float64 gives float32 on the chip",
        "compute in float32, or move the tensor to the CPU before the cast",
        "Ascend/pytorch torch_npu/csrc/aten/common/ToKernelNpu.cpp",
    )


def _use(action: Action, what: str) -> str:
    return f"{action.operator} {action.verb} {what} on {action.where}"


# One missing wait shows at every later use, so repeats are told by the earlier place.
def race(action: Action, earlier: Action) -> Finding:
    return action.finding(
        "stream-race",
        f"{_use(action, 'memory')} that {earlier.where} may still be "
        + ("writing" if earlier.writes else "reading"),
        "call wait() on the collective's handle first"
        if earlier.is_collective
        else "make the later stream wait for the earlier one, with wait_stream() or an event",
        _STREAMS,
        earlier.remark(_use(earlier, "it")),
        topic=earlier.site,
    )


def unrecorded(free: Action, use: Action) -> Finding:
    return free.finding(
        "stream-race",
        f"missing record_stream: a tensor is freed while {use.where} may still be using it",
        _RECORD_STREAM,
        _ALLOCATOR,
        use.remark(_use(use, "it")),
    )


def reuse(action: Action, use: Action, free: Action) -> Finding:
    return action.finding(
        "stream-race",
        f"{action.operator} may get the memory of a freed tensor that {use.where} is still using",
        _RECORD_STREAM,
        _ALLOCATOR,
        use.remark(_use(use, "that tensor")),
        free.remark("it is freed without record_stream"),
        topic=f"freed after {use.site}",
    )


def host_use(action: Action, copy: Action) -> Finding:
    if copy.writes:
        summary = (
            f"the host {action.verb} the target of a non-blocking copy that may not have arrived"
        )
    else:
        summary = (
            "the host overwrites the pinned source of a non-blocking copy that may not have left"
        )
    if action.operator == "aten::resolve_conj":  # which is how tolist() and numpy() show
        action = dataclasses.replace(action, operator=copy.operator)
        summary += ", by tolist() or numpy()"
    started = copy.remark(f"the copy starts on {copy.where}")
    return action.finding("unsynced-copy", summary, _SYNCHRONIZE, _COPIES, started, topic=copy.site)


def source_changed(copy: Action) -> Finding:
    return copy.finding(
        "unsynced-copy",
        "the pinned source of this non-blocking copy changes before any synchronisation, "
        "perhaps through a NumPy array",
        _SYNCHRONIZE,
        _COPIES,
    )


def fork(action: Action, *first_use: Action) -> Finding:
    return action.finding(
        "fork",
        "the device is used in a process that was forked after its parent had used it",
        "start the child with multiprocessing's 'spawn' method, or fork before the first use; "
        "device_count() and is_available() are safe",
        "Ascend/pytorch torch_npu/npu/__init__.py",
        *(Remark("the parent first uses the device", it.place) for it in first_use),
        topic="fork",
    )


def shortage(
    action: Action, device: int, needed: int, limit: int, refused: int, largest: list[Any]
) -> Finding:
    remarks = []
    for fields, size, dtype, shape in largest:
        what = f"a {dtype} tensor {shape}" if dtype else "a tensor"
        remarks.append(Remark(f"{what} holds {format_size(size)}", line_at(fields[0])))
    summary = (
        f"the tensors outgrow the {format_size(limit)} of npu:{device} here, "
        f"and come to need {format_size(needed)}"
    )
    finding = action.finding(
        "out-of-memory",
        summary + (f"; a request for {format_size(refused)} is refused" if refused else ""),
        "free tensors sooner, or use a smaller batch, half precision or activation checkpointing",
        _ALLOCATOR,
        *remarks,
        topic="peak",
    )
    return dataclasses.replace(finding, gravity=needed)
