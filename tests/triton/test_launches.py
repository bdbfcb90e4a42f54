"""A launch among the device's other work: bounds, graphs, the checker and torch.compile."""

import inspect

import pytest
import torch
import triton
import triton.language as tl

import softnpu
from tests.support import run_python


@triton.jit
def add_to(total, x, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    addend = tl.load(x + places)  # reads
    tl.store(total + places, tl.load(total + places) + addend)


@triton.jit
def fill(out, start):
    tl.store(out + start + tl.arange(0, 4), 1.0)  # writes


@triton.jit
def fill_at(addresses):
    tl.store(tl.load(addresses).to(tl.pointer_type(tl.float32)) + tl.arange(0, 4), 1.0)


def line_of(kernel, mark):
    lines, first = inspect.getsourcelines(kernel.fn)
    return first + next(at for at, line in enumerate(lines) if f"# {mark}" in line)


def test_a_load_outside_its_tensor_names_the_line():
    place = f"test_launches.py:{line_of(add_to, 'reads')}: in add_to, program \\(1, 0, 0\\)"
    with pytest.raises(IndexError, match=f"{place}: a load reaches element 6 of x, which has 6"):
        add_to[(2,)](torch.zeros(8, device="npu"), torch.ones(6, device="npu"), 4)


@pytest.mark.parametrize("start", [-1, 1, 1 << 40, 1 << 46])
def test_a_store_outside_a_view_leaves_its_neighbours(start):
    whole = torch.zeros(12, device="npu")
    with pytest.raises(IndexError, match=f":{line_of(fill, 'writes')}: in fill"):
        fill[(1,)](whole[4:8], start)
    assert not whole.any()


def test_an_address_from_a_table_must_be_in_a_live_tensor():
    target, host = torch.zeros(4, device="npu"), torch.zeros(4)
    fill_at[(1,)](torch.tensor([target.data_ptr()], device="npu"))
    assert target.all()
    for address in (0, host.data_ptr(), target.data_ptr() + 4):
        with pytest.raises(IndexError, match="lies in no tensor"):
            fill_at[(1,)](torch.tensor([address], device="npu"))


def test_a_tensor_elsewhere_is_refused():
    for device in ("cpu", "npu:1"):
        with pytest.raises(ValueError, match=f"runs on npu:0, but out is on {device}"):
            fill[(1,)](torch.zeros(4, device=device), 0)


def test_a_graph_replays_launches_and_its_capture_runs_none():
    total, x = torch.zeros(2, 8, device="npu")
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        add_to[(2,)](total, x + 1, 4)
    assert not total.any()
    for value in (1, 10):
        x.fill_(value)
        graph.replay()
    assert total.tolist() == [13] * 8


@pytest.mark.parametrize("waits", [False, True])
def test_the_checker_sees_a_launch_on_its_stream(waits):
    side = torch.npu.Stream()
    with softnpu.check(raises=False) as report:
        total, x = torch.zeros(8, device="npu"), torch.ones(8, device="npu")
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            add_to[(2,)](total, x, 4)
        x.sum()  # which the kernel only reads
        if waits:
            side.synchronize()
        total.sum()
    assert [(it.rule, it.file) for it in report.findings] == [("stream-race", __file__)] * (
        not waits
    )


@pytest.mark.parametrize("backend", ["inductor", "npugraph_ex"])
def test_a_launch_in_a_compiled_function(backend):
    def twice(x):
        total = x.clone()
        add_to[(2,)](total, x, 4)
        return total + 1

    compiled = torch.compile(twice, backend=backend, fullgraph=True)
    for x in torch.randn(2, 8):
        assert compiled(x.npu()).cpu().equal(2 * x + 1)


def test_asking_for_the_target_does_not_start_the_device():
    run_python("""
        import torch, triton
        assert triton.runtime.driver.active.get_current_target().arch == "Ascend910B3"
        assert triton.runtime.driver.active.utils.get_device_properties(0)["num_aicore"] == 20
        assert not torch.npu.is_initialized()
    """)


TRANSFER = "from torch_npu.contrib import transfer_to_npu"


@pytest.mark.parametrize(
    ("imports", "environment"),
    [
        (f"import triton; {TRANSFER}", {}),
        (TRANSFER, {}),
        ("import triton", {"TORCH_TRANSFER_TO_NPU": "1"}),
    ],
)
def test_a_cuda_script_launches_on_the_device(imports, environment):
    code = f"""
        {imports}
        import torch
        from tests.triton.test_launches import fill
        out = torch.zeros(6, device="cuda")
        fill[(1,)](out, 1)
        print(out.device, out.int().tolist())
    """
    assert run_python(code, **environment).stdout == "npu:0 [0, 1, 1, 1, 1, 0]\n"


def test_without_a_device_triton_has_no_driver_of_ours():
    run_python(
        """
        import pytest, triton
        with pytest.raises(RuntimeError, match="0 active drivers"):
            triton.runtime.driver.active.get_current_target()
        """,
        SOFTNPU_DEVICES="0",
    )
