"""What a check does to its process, and to child processes."""

import torch

import softnpu
from tests.checker.programs import check_source, rules
from tests.support import run_python


def test_the_program_is_told_the_chip_and_the_memory():
    before = torch.npu.get_device_properties()
    with softnpu.check("310p", "1GiB"):
        inside = torch.npu.get_device_properties()
    assert (inside.name, inside.total_memory) == ("Ascend310P3", 1 << 30)
    assert torch.npu.get_device_properties() == before


def test_a_child_may_choose_another_chip():
    program = "import torch; torch.ones(2, dtype=torch.bfloat16, device='npu')"
    with softnpu.check("A3", raises=False) as report:
        run_python(program, SOFTNPU_CHIP="Ascend310P3")
    assert [it.summary for it in report.errors] == ["aten::ones: the Ascend310P3 has no bfloat16"]


def test_repeats_are_counted_exactly(tmp_path):
    source = """
        x = torch.ones(4, device="npu")
        for _ in range(37):
            x.double()
        x.double()
        """
    assert [finding.count for finding in check_source(tmp_path, source).findings] == [37, 1]


def test_the_checker_s_memory_does_not_grow():
    run_python(
        """
        import ctypes, sys, torch, softnpu

        # Not resident memory, which jumps when Linux makes huge pages.
        def in_use():
            mallinfo = ctypes.CDLL("libc.so.6").mallinfo2
            mallinfo.restype = Counts
            counts = mallinfo().values
            return counts[4] + counts[7] + 64 * sys.getallocatedblocks()  # mapped, heap, Python's

        class Counts(ctypes.Structure):
            _fields_ = [("values", ctypes.c_size_t * 10)]

        def steps(count):
            for _ in range(count):
                side, main = torch.npu.Stream(), torch.npu.current_stream()
                with torch.npu.stream(side):
                    batch = torch.ones(8).pin_memory().to("npu", non_blocking=True)
                main.wait_event(side.record_event())
                torch.fmax(batch * weight, batch).double().sum().backward()
            return in_use()

        weight = torch.ones(8, device="npu", requires_grad=True)
        with softnpu.check(raises=False):
            settled = steps(1_000)
            assert steps(10_000) - settled < 256 << 10
        """
    )


def test_a_malformed_notice_is_named():
    result = run_python("import torch_npu", check=False, SOFTNPU_CHECK='{"journal": "x"}')
    assert "SOFTNPU_CHECK is for softnpu's own use" in result.stderr


def test_code_without_builtins_is_checked():
    scope = {"__builtins__": {}, "x": torch.ones(2, device="npu")}
    with softnpu.check(raises=False) as report:
        eval("x.double(), x.fmax(x)", scope)
    assert rules(report) == ["float64-cast", "host-fallback"]
