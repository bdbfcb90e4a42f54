import time

import pytest
import torch

from tests import torch_features


def test_stream_context_selects_stream_and_device():
    side = torch.npu.Stream(1, priority=-1)
    assert side != torch.npu.Stream(1)
    assert side.priority == -1
    with torch.npu.stream(side), torch.npu.stream(None):
        assert torch.npu.current_stream() == side == torch.accelerator.current_stream()
        assert torch.npu.current_device() == 1
        assert torch.npu.current_stream(0) == torch.npu.default_stream(0)
    assert torch.npu.current_device() == 0
    assert torch.npu.current_stream(1) == torch.npu.default_stream(1)
    assert len({side, torch.npu.ExternalStream(side.npu_stream, 1)}) == 1


def test_work_across_streams():
    side, x = torch.npu.Stream(), torch.ones(3, device="npu", requires_grad=True)
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        y = x * 2
        x.record_stream(side)
    event = side.record_event()
    assert isinstance(event, torch.npu.Event)
    torch.npu.current_stream().wait_event(event)
    y.sum().backward()
    assert side.query()
    assert event.query()
    assert x.grad.tolist() == [2, 2, 2]


def test_event_times_lie_within_the_host_s():
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    with pytest.raises((RuntimeError, ValueError), match=torch_features.UNRECORDED_EVENT):
        start.elapsed_time(end)
    before = time.monotonic()
    start.record()
    time.sleep(0.01)
    end.record()
    end.synchronize()
    assert 10 <= start.elapsed_time(end) <= (time.monotonic() - before) * 1000


def test_untimed_events_refuse_timing():
    torch_features.UNTIMED_EVENTS.require()
    event = torch.npu.current_stream().record_event()
    with pytest.raises((RuntimeError, ValueError), match="enable_timing"):
        event.elapsed_time(event)


def test_named_ranges_reach_the_profiler():
    mstx = torch.npu.mstx
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert mstx.range_push("outer") == 0
        mstx.mstx_range("call", domain="model")(torch.neg)(torch.ones(1).npu())
        mstx.mark("here")
        assert [mstx.range_pop(), mstx.range_pop()] == [0, -1]
    assert {"outer", "model::call", "here"} <= {event.name for event in profile.events()}
