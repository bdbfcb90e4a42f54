"""Operators and dtypes that the chip has and PyTorch's CPU device lacks or sums badly."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_rounded_once, random

each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
WIDENED = {
    "cdist": lambda x: torch.cdist(x[0], x[1], p=1),
    "avg_pool3d": lambda x: F.avg_pool3d(x[None], 2),
    "antialias": lambda x: F.interpolate(x[None], (5, 4), mode="bicubic", antialias=True),
    "grid_sample": lambda x: F.grid_sample(
        x[None], x[None, :, :, :2].detach() / 4, align_corners=True
    ),
    "conv": lambda x: F.conv2d(x, x[None, :, :3, :3].detach()),
    "conv_transpose": lambda x: F.conv_transpose1d(
        x, x[:2].detach().view(8, 4, 4), stride=2, groups=2
    ),
    "conv3d": lambda x: F.conv3d(x[None], x[None, None, :2, :3, :3].detach()),
    "multi_margin": lambda x: F.multi_margin_loss(x[0], x[0].detach().gt(0).sum(1) % 8),
    "prod": lambda x: x[0].prod(0, dtype=x.dtype),
    "quantile": lambda x: x.quantile(0.5, 1),
    "pinv": lambda x: torch.linalg.pinv(x[0, :2]),
    "qr": lambda x: torch.linalg.qr(x[0].detach()).R,
}


@each_half
@pytest.mark.parametrize("function", WIDENED.values(), ids=WIDENED)
def test_half_precision_is_rounded_once(function, dtype):
    exact = random(4, 8, 8, dtype=dtype).requires_grad_()
    x = exact.detach().to("npu", dtype).requires_grad_()
    assert_rounded_once(function(x), function(exact), dtype)


@each_half
def test_widened_out_is_resized_and_returned(dtype):
    x, out = random(3, 3, dtype=dtype), torch.empty(0, dtype=dtype, device="npu")
    assert torch.linalg.inv(x.to(out), out=out) is out
    assert_rounded_once(out, x.inverse(), dtype)


@pytest.mark.parametrize(
    "pick", [lambda w, i: F.embedding(i, w), lambda w, i: w[i], lambda w, i: w.index_select(0, i)]
)
def test_long_half_sum_over_a_repeated_index(pick):
    weight = torch.zeros(1, 1, dtype=torch.bfloat16, device="npu", requires_grad=True)
    pick(weight, torch.zeros(1024, dtype=torch.long, device="npu")).sum().backward()
    assert weight.grad.item() == 1024


def test_int32_targets_and_indices():
    x, index = random(5, 4).requires_grad_(), torch.tensor([3, 0, 1, 1, 2])
    on_npu, narrow = x.detach().float().npu().requires_grad_(), index.int().npu()
    for function in (F.cross_entropy, F.multi_margin_loss, lambda x, i: x.take(i).sum()):
        (grad,) = torch.autograd.grad(function(on_npu, narrow), on_npu)
        assert_rounded_once(grad, torch.autograd.grad(function(x, index), x)[0], torch.float32)
    torch.testing.assert_close(F.one_hot(narrow).cpu(), F.one_hot(index).int())


def test_float_weights_beside_half_input():
    x, weight, target = (
        random(5, 4, dtype=torch.half),
        random(4).abs(),
        torch.tensor([3, 0, 1, 1, 2]),
    )
    loss = F.nll_loss(x.half().npu(), target.npu(), weight.float().npu())
    assert_rounded_once(loss, F.nll_loss(x, target, weight), torch.half)


@each_half
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_half_to_float(name, dtype):
    exact, grad = random(3, 9, dtype=dtype).requires_grad_(), random(3, 9)
    x = exact.detach().to("npu", dtype).requires_grad_()
    y, expected = getattr(torch, f"_{name}")(x, 1, True), getattr(torch, name)(exact, 1)
    assert_rounded_once(y, expected, torch.float32)
    y.backward(grad.to(y))
    assert_rounded_once(x.grad, torch.autograd.grad(expected, exact, grad)[0], dtype)


def test_sync_batch_norm_steps_equal_batch_norm_of_the_whole_batch():
    x, weight, bias = (random(*shape).requires_grad_() for shape in [(7, 3, 5), (3,), (3,)])
    grad, running = random(7, 3, 5), [random(3), random(3).abs()]
    parts, grads = x.detach().float().npu().split([2, 5]), grad.float().npu().split([2, 5])
    w, b, *npu_running = (t.detach().float().npu() for t in (weight, bias, *running))
    counts = torch.tensor([10, 25], device="npu")
    expected = F.batch_norm(x, *running, weight, bias, training=True)

    stats = map(torch.stack, zip(*(torch.batch_norm_stats(p, 1e-5) for p in parts), strict=True))
    mean, invstd = torch.batch_norm_gather_stats_with_counts(
        parts[0], *stats, *npu_running, 0.1, 1e-5, counts
    )
    output = torch.cat([torch.batch_norm_elemt(p, w, b, mean, invstd, 1e-5) for p in parts])
    ranks = [(g, p, mean, invstd, w) for g, p in zip(grads, parts, strict=True)]
    reduced = [torch.batch_norm_backward_reduce(*rank, True, True, True) for rank in ranks]
    *sums, grad_weight, grad_bias = map(sum, zip(*reduced, strict=True))
    grad_input = torch.cat(
        [torch.batch_norm_backward_elemt(*rank, *sums, counts) for rank in ranks]
    )

    exact = [expected, *running, *torch.autograd.grad(expected, [x, weight, bias], grad)]
    for actual, reference in zip(
        [output, *npu_running, grad_input, grad_weight, grad_bias], exact, strict=True
    ):
        assert_rounded_once(actual, reference, torch.float32)


def test_fused_dropout():
    x = torch.ones(10_000, device="npu", requires_grad=True)
    output, mask = torch._fused_dropout(x, 0.8)
    output.sum().backward()
    assert mask.dtype == torch.uint8
    assert mask.float().mean().item() == pytest.approx(0.8, abs=0.02)
    assert torch.equal(output, mask * 1.25)
    assert torch.equal(x.grad, output)


@pytest.mark.parametrize(("name", "gates"), [("lstm", 4), ("gru", 3)])
def test_fused_gate_passes(name, gates):
    shapes = [(2, gates * 3), (2, gates * 3), (2, 3), (gates * 3,), (gates * 3,)]
    operands = [random(*shape).npu().requires_grad_() for shape in shapes]
    fused = getattr(torch.ops.aten, f"_thnn_fused_{name}_cell")
    assert torch.autograd.gradcheck(lambda *args: fused(*args)[:-1], operands)

    cell, x, h = getattr(torch.nn, f"{name.upper()}Cell")(5, 3).double(), random(2, 5), random(2, 3)
    arguments = x @ cell.weight_ih.T, h @ cell.weight_hh.T, h, cell.bias_ih, cell.bias_hh
    expected = cell(x, (h, h))[0] if name == "lstm" else cell(x, h)
    torch.testing.assert_close(fused(*(a.npu() for a in arguments))[0].cpu(), expected)
