"""The rules on what the chip accepts, each with faulty programs and their mended twins."""

import pytest
import torch

import softnpu
from softnpu.checker import facts
from tests.checker.programs import assert_only_the_faulty_one_is_found as assert_found
from tests.checker.programs import check_source

REFUSED = {
    "only the last step on a float64 range": (
        "dtype",
        """
          angles = torch.arange(8, dtype=torch.float64, device="npu")
          cosines = angles.cos()
        - cosines.repeat_interleave(2)  # here
        + cosines.float().repeat_interleave(2)
        """,
    ),
    "indexing complex64": (
        "dtype",
        """
          x, rows = torch.ones(4, dtype=torch.complex64).npu(), torch.tensor([0, 2]).npu()
          x[1:3]
        - x[rows]  # here
        + torch.view_as_complex(torch.view_as_real(x)[rows])
        """,
    ),
    "gathering complex128": (
        "dtype",
        """
        - x = torch.ones(4, dtype=torch.complex128).npu()
        + x = torch.ones(4, dtype=torch.complex64).npu()
          x.gather(0, torch.tensor([0, 2]).npu())  # here
        """,
    ),
    "random uint64": (
        "dtype",
        """
        - torch.randint(9, (4,), dtype=torch.uint64, device="npu")  # here
        + torch.randint(9, (4,), dtype=torch.int64, device="npu")
        """,
    ),
    "adding uint64": (
        "dtype",
        """
          import contextlib
        - x = torch.ones(4, dtype=torch.uint64).npu()
        + x = torch.ones(4, dtype=torch.int64).npu()
          with contextlib.suppress(NotImplementedError):
              x + x  # here
        """,
    ),
    "bfloat16 weights in a float32 norm": (
        "dtype",
        """
          import contextlib
          norm = torch.nn.LayerNorm(4).bfloat16().npu()
        - with contextlib.suppress(RuntimeError):
        + with torch.autocast("npu", torch.bfloat16):
              norm(torch.ones(2, 4, device="npu"))  # here
        """,
    ),
    "the copy of a permuted view, not the view": (
        "rank",
        """
        - rank = 10
        + rank = 8
          view = torch.randn([2] * rank).npu().permute(*reversed(range(rank)))
          view.reshape(-1)  # here
          view.permute(*reversed(range(rank))).cpu()
        """,
    ),
    "a copy whose axes merge": (
        "rank",
        """
          x = torch.zeros(1024, device="npu").view([2] * 10)
        - x.permute(1, 0, 3, 2, 5, 4, 7, 6, 9, 8).contiguous()  # here
        + x.permute(5, 6, 7, 8, 9, 0, 1, 2, 3, 4).contiguous()
        """,
    ),
    "a cast, but not a transfer or a read": (
        "rank",
        """
          x = torch.ones([1] * 9).to("npu", torch.half)
        - x.float()  # here
        + x.to("cpu", torch.float), x.item(), x.clone()
        """,
    ),
    "arithmetic, with its gradient": (
        "rank",
        """
          x = torch.ones(512, device="npu", requires_grad=True)
        - y = x.view([2] * 9).exp()  # here
        + y = x.exp().view([2] * 9)
          y.view(-1).sum().backward()
        """,
    ),
    "a result with too many dimensions": (
        "rank",
        """
          x = torch.ones([2] * 8, device="npu")
        - torch.stack([x, x])  # here
        + torch.cat([x, x])
        """,
    ),
    "a head that is too wide": (
        "constraint",
        """
        - q = torch.ones(1, 1, 4, 1024, device="npu")
        + q = torch.ones(1, 1, 4, 768, device="npu")
          torch_npu.npu_fusion_attention(q, q, q, 1, "BNSD")  # here
        """,
    ),
    "a compressed mask of another size": (
        "constraint",
        """
          q = torch.ones(1, 1, 16, 16, device="npu")
        - mask = torch.ones(16, 16, dtype=torch.bool, device="npu").triu(1)
        + mask = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)
          attend = torch_npu.npu_fusion_attention
          attend(q, q, q, 1, "BNSD", atten_mask=mask, sparse_mode=2)  # here
        """,
    ),
    "a module in channels_last": (
        "constraint",
        """
          layer = torch.nn.Conv2d(3, 3, 3).npu()
        - layer.to(memory_format=torch.channels_last)  # here
        + layer.to(memory_format=torch.contiguous_format)
        """,
    ),
    "a tensor in channels_last": (
        "constraint",
        """
          x = torch.ones(1, 4, 4, 3, device="npu", requires_grad=True)
        - x.contiguous(memory_format=torch.channels_last)  # here
          pooled = F.max_pool2d(x.permute(0, 3, 1, 2), 2, return_indices=True)
          F.max_unpool2d(*pooled, 2).sum().backward()
        """,
    ),
    "a cast, but not a factory or a transfer": (
        "float64-cast",
        """
          x = torch.ones(4, device="npu")
        - x.double()  # here
        + x.cpu().double().npu().double(), x.to("npu", torch.float64), x.sum(dtype=torch.float64)
        """,
    ),
    "what follows from a cast is float32": (
        "float64-cast",
        """
        - x = torch.ones(4, device="npu").to(torch.float64)  # here
        + x = torch.ones(4, device="npu")
          x[1:].cos().repeat_interleave(2)
        """,
    ),
    "fmax twice": (
        "host-fallback",
        """
          x = torch.ones(4, device="npu")
        - torch.fmax(x, x)  # here
        - torch.fmax(x, x)
        + torch.maximum(x, x), torch.fmax(x.cpu(), x.cpu())
        """,
    ),
    "inside a composite": (
        "host-fallback",
        """
          x = torch.eye(3, device="npu")
        - torch.linalg.inv(x)  # here
        + torch.inverse(x)
        """,
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_faulty_program_alone_is_found(tmp_path, name):
    assert_found(tmp_path, *REFUSED[name])


def test_bfloat16_on_a_chip_without_it_is_one_finding(tmp_path):
    source = """
          weight = torch.ones(4, 4, dtype=torch.bfloat16).npu().t().cpu()
        - dtype = torch.bfloat16
        + dtype = torch.bfloat16 if torch.npu.is_bf16_supported() else torch.float16
          x = torch.ones(4, 4, device="npu").to(dtype)  # here
          (x @ x).float()
        """
    assert assert_found(tmp_path, "dtype", source, chip="310P").count == 3
    assert check_source(tmp_path, source, chip="A3").findings == []


@pytest.mark.parametrize("chip", ["A3", "310P", "950"])
def test_nothing_is_said_about_a_chip_without_a_fact(tmp_path, chip):
    source = REFUSED["only the last step on a float64 range"][1]
    assert check_source(tmp_path, source, chip=chip).findings == []


def test_notes_are_only_counted_unless_asked_for(tmp_path):
    source = """
        - x = torch.ones(1, 2, 2, dtype=torch.bfloat16).npu()
        + x = torch.ones(1, 2, 2, dtype=torch.float16).npu()
          x.frac_()  # here
        """
    assert assert_found(tmp_path, "unverified", source, notes=True).severity == "note"
    report = check_source(tmp_path, source)
    assert (report.findings, report.to_json()["notes"]) == ([], 1)
    assert "1 note (not shown)" in str(report)


def test_repeats_are_counted_exactly(tmp_path):
    source = """
        x = torch.ones(4, device="npu")
        for _ in range(37):
            x.double()
        x.double()
        """
    assert [finding.count for finding in check_source(tmp_path, source).findings] == [37, 1]


def test_how_softnpu_computes_a_kernel_is_not_judged():
    """Attention, recurrent layers and fused operators have gradients of their own upstream."""
    import torch_npu

    x = torch.randn(2, 4, 8, 16, device="npu", requires_grad=True)
    with softnpu.check(raises=False) as report:
        outputs = [
            torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True),
            torch.nn.GRU(16, 8).npu()(x[0])[0],
            torch_npu.npu_rms_norm(x, x[0, 0, 0])[0],
            torch_npu.npu_swiglu(x),
        ]
        sum(output.sum() for output in outputs).backward()
    assert report.findings == []


def test_printing_and_loss_scaling_are_not_judged():
    layer = torch.nn.Linear(2, 2).npu()
    optimizer, scaler = torch.optim.SGD(layer.parameters()), torch.amp.GradScaler("npu")
    with softnpu.check(raises=False) as report:
        scaler.scale(layer.weight.sum()).backward()
        scaler.step(optimizer)
        assert "npu:0" in str(layer.weight)
        layer.double()
    assert [(it.rule, it.count) for it in report.findings] == [("float64-cast", 3)]


def test_fake_tensors_are_not_judged():
    with softnpu.check(raises=False) as report, torch._subclasses.FakeTensorMode():
        torch.ones([2] * 9, device="npu").double()
    assert (report.findings, report.peak_memory_by_device.keys() - {"npu:0", "npu:1"}) == (
        [],
        set(),
    )


def test_a_call_under_a_mode_or_a_transform_is_judged_once():
    from torch.utils.flop_counter import FlopCounterMode

    x = torch.ones(3, 4, device="npu")
    with softnpu.check(raises=False) as report:
        with FlopCounterMode(display=False):
            torch.fmax(x, x)
        torch.vmap(torch.fmax)(x, x)
        torch.func.grad(lambda x: torch.fmax(x, x).sum())(x)
    assert [(it.rule, it.count) for it in report.findings] == [("host-fallback", 3)]


def test_another_library_s_operator_falls_back_only_without_a_device_kernel():
    with torch.library._scoped_library("checked", "DEF") as library:
        for name, key in [("on_host", "CPU"), ("on_device", "PrivateUse1")]:
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, lambda x: x + 1, key)
        with softnpu.check(raises=False) as report:
            torch.ops.checked.on_host(torch.ops.checked.on_device(torch.ones(2, device="npu")))
    assert [(it.rule, it.operator) for it in report.findings] == [
        ("host-fallback", "checked::on_host")
    ]


def test_every_fact_names_real_operators_chips_and_a_source():
    known = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    chips = {family.name for family in facts.families()} | {"all"}
    for limit in facts.limits():
        assert set(limit.operators) <= known, limit
        assert set(limit.chips) <= chips, limit
        assert limit.rule in ("dtype", "constraint") and limit.names() is not None
        assert limit.mend and limit.source
    assert facts.verified_dtypes().keys() <= known
