"""Races between streams."""

import itertools
import random
import threading

import pytest
import torch

import softnpu
from tests.checker.programs import assert_only_the_faulty_one_is_found as assert_found
from tests.checker.programs import check_source

UPLOAD = """
      side, main = torch.npu.Stream(), torch.npu.current_stream()
      batch = torch.ones(64).pin_memory()
      with torch.npu.stream(side):
          x = batch.to("npu", non_blocking=True)  # there
          uploaded = side.record_event()
    + {fix}
      y = x * 2  # here
      z = x + y
    """


FREE = """
      side, main = torch.npu.Stream(), torch.npu.current_stream()
      x = torch.ones(64, device="npu")
      side.wait_stream(main)
      with torch.npu.stream(side):
          y = x * 2  # there
    + {before}
      del x  # there
    + {after}
      z = torch.zeros(64, device="npu")  # here
    """


@pytest.mark.parametrize(
    "fix",
    [
        "main.wait_stream(side)",
        "uploaded.wait()",
        "uploaded.synchronize()",
        "side.synchronize()",
        "torch.npu.synchronize()",
        "torch.accelerator.synchronize()",
        "torch.npu.empty_cache()",
        "with torch.npu.graph(torch.npu.NPUGraph()): pass",
        "while not uploaded.query(): pass",
        "third = torch.npu.Stream(); third.wait_stream(side); main.wait_stream(third)",
        "with side: torch.ones(1, device='npu').item()",
    ],
)
def test_an_upload_on_a_side_stream(tmp_path, fix):
    finding = assert_found(tmp_path, "stream-race", UPLOAD.format(fix=fix))
    assert (finding.operator, finding.count) == ("aten::mul", 2)


@pytest.mark.parametrize(
    "useless", ["side.wait_stream(main)", "main.synchronize()", "torch.npu.synchronize(1)"]
)
def test_the_wrong_wait_does_not_fix_it(tmp_path, useless):
    source = UPLOAD.replace("+ {fix}", f"  {useless}\n    + pass")
    assert [it.rule for it in check_source(tmp_path, source).findings] == ["stream-race"]


@pytest.mark.parametrize(
    ("before", "after"),
    [("x.record_stream(side)", ""), ("main.wait_stream(side)", ""), ("", "side.synchronize()")],
)
def test_reuse_after_a_free(tmp_path, before, after):
    assert_found(tmp_path, "stream-race", FREE.format(before=before, after=after))


RACES = {
    "a write after a read": """
          x, side = torch.ones(8).npu(), torch.npu.Stream()
          with torch.npu.stream(side):
              total = x.sum()  # there
        - x.zero_()  # here
        + x.mean()
        """,
    "an event that was recorded too early": """
          x, side = torch.ones(8).npu(), torch.npu.Stream()
        - event = side.record_event()
          with torch.npu.stream(side):
              x.add_(1)  # there
        + event = side.record_event()
          event.wait()
          x.cpu()  # here
        """,
    "columns": """
          x, side = torch.ones(4, 8).npu(), torch.npu.Stream()
          with torch.npu.stream(side):
              x[:, :4].zero_()  # there
        - x[:, 3:].zero_()  # here
        + x[:, 4:].zero_()
        """,
    "rows that indices choose": """
          x, side, rows = torch.ones(4, 8).npu(), torch.npu.Stream(), torch.arange(4).npu()
          with torch.npu.stream(side):
              x.index_fill_(0, rows[:2], 0)  # there
        - x.sum()  # here
        + x.index_fill_(0, rows[2:], 0), x[3].sum(), torch.ones_like(x)
        """,
    "a recurrent layer": """
          layer, side = torch.nn.LSTM(4, 4).npu(), torch.npu.Stream()
          x = torch.ones(3, 2, 4).npu()
          with torch.npu.stream(side):
              y, _ = layer(x)  # there
        + side.synchronize()
          y.sum()  # here
        """,
    "a fused operator": """
          x, side = torch.ones(2, 8).npu(), torch.npu.Stream()
          with torch.npu.stream(side):
              x.mul_(2)  # there
        + side.synchronize()
          torch_npu.npu_swiglu(x)  # here
        """,
    "a graph's replay": """
          x, graph, side = torch.ones(8, device="npu"), torch.npu.NPUGraph(), torch.npu.Stream()
          with torch.npu.graph(graph):
              y = x * 2
          torch.npu.synchronize()
          with torch.npu.stream(side):
              x.add_(1)  # there
        + torch.npu.current_stream().wait_stream(side)
          graph.replay()  # here
          y.sum().item()
        """,
    "pinned memory between two streams": """
          x, side = torch.ones(8).npu(), torch.npu.Stream()
          with torch.npu.stream(side):
              host = x.to("cpu", non_blocking=True)  # there
        + torch.npu.current_stream().wait_stream(side)
          host.to("npu", non_blocking=True)  # here
        """,
    "a hook that offloads saved tensors": """
          side = torch.npu.Stream()
          def offload(tensor):
        +     side.wait_stream(torch.npu.current_stream())
              with torch.npu.stream(side):
                  return tensor.to("cpu", non_blocking=True)  # here
          x = torch.ones(8, device="npu", requires_grad=True)  # there
          with torch.autograd.graph.saved_tensors_hooks(offload, lambda tensor: tensor):
              x.sin()
        """,
}


@pytest.mark.parametrize("name", RACES)
def test_races(tmp_path, name):
    assert_found(tmp_path, "stream-race", RACES[name])


CLEAN = {
    "a blocking upload on a side stream": """
        with torch.npu.stream(torch.npu.Stream()):
            x = torch.ones(8).npu()
        x * 2
        """,
    "copies between devices": """
        x = torch.ones(8, device="npu:0")
        for _ in range(3):
            y = x.to("npu:1", non_blocking=True) * 2
            x.copy_(y, non_blocking=True).add_(1)
        """,
    "a backward pass over two streams": """
        main, side = torch.npu.current_stream(), torch.npu.Stream()
        weight = torch.ones(8, device="npu", requires_grad=True)
        for _ in range(3):
            side.wait_stream(main)
            with torch.npu.stream(side):
                hidden = (weight * 2).sin()
            main.wait_stream(side)
            hidden.cos().sum().backward()
            weight.data.sub_(weight.grad)
            del hidden
        """,
    "a prefetcher": """
        main, side = torch.npu.current_stream(), torch.npu.Stream()
        for _ in range(40):
            with torch.npu.stream(side):
                batch = torch.ones(64).pin_memory().to("npu", non_blocking=True)
            main.wait_stream(side)
            batch.record_stream(main)
            batch.sum()
        """,
    "a hook that offloads a saved result": """
        side = torch.npu.Stream()
        def offload(tensor):
            side.wait_stream(torch.npu.current_stream())
            tensor.record_stream(side)
            with torch.npu.stream(side):
                return tensor.to("cpu", non_blocking=True)
        with torch.autograd.graph.saved_tensors_hooks(offload, lambda tensor: tensor):
            torch.ones(8, device="npu", requires_grad=True).exp().softmax(0)
        """,
}


@pytest.mark.filterwarnings("ignore:The AccumulateGrad")
@pytest.mark.parametrize("name", CLEAN)
def test_sound_programs(tmp_path, name):
    report = check_source(tmp_path, CLEAN[name])
    assert report.findings == [], report


def test_views_race_exactly_when_they_share_an_element():
    def cut():
        return tuple(slice(choose.randrange(3), None, choose.randint(1, 3)) for _ in range(3))

    choose, side = random.Random(0), torch.npu.Stream()
    numbers = torch.arange(5 * 6 * 7).view(5, 6, 7)
    outcomes = set()
    for first, second in itertools.pairwise(cut() for _ in range(60)):
        x = numbers.npu()
        with softnpu.check(raises=False) as report:
            with torch.npu.stream(side):
                x[first].zero_()
            x[second].transpose(0, 2).sum()
        shared = bool(torch.isin(numbers[first].flatten(), numbers[second].flatten()).any())
        assert bool(report.findings) == shared, (first, second)
        outcomes.add(shared)
    assert outcomes == {False, True}


def test_other_threads_are_checked():
    def fill():
        with torch.npu.stream(torch.npu.Stream()):
            x.zero_()

    x = torch.ones(8).npu()
    with softnpu.check(raises=False) as report:
        thread = threading.Thread(target=fill)
        thread.start()
        thread.join()
        x.sum()
    assert [finding.rule for finding in report.findings] == ["stream-race"]


@pytest.mark.parametrize("fix", ["work.wait()", "work.get_future().wait()"])
def test_a_collective_needs_its_wait(tmp_path, monkeypatch, fix):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    source = f"""
          import torch.distributed as dist
          dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
          x = torch.ones(8, device="npu")
          dist.all_reduce(x)
          work = dist.all_reduce(x.add_(1), async_op=True)  # there
        + {fix}
          x.sum()  # here
          dist.destroy_process_group()
        """
    assert "wait()" in assert_found(tmp_path, "stream-race", source).fix
