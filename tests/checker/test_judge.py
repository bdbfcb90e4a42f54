"""Which calls the rules are asked about."""

import torch

import softnpu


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
