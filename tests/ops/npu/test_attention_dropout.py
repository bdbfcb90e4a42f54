"""Dropout in npu_fusion_attention is random, repeatable, and the same in both passes."""

import pytest
import torch

import torch_npu
from tests.ops.npu.attention_training_cases import kept_bits


def attend(query, value, **options):
    return torch_npu.npu_fusion_attention(query, query, value, 2, "BNSD", keep_prob=0.75, **options)


@pytest.fixture
def operands():
    """Uniform weights and one-hot values, so that the result shows what was kept."""
    value = torch.eye(40, device="npu").repeat(1, 2, 1, 1).requires_grad_()
    return torch.zeros(1, 2, 40, 8, device="npu"), value


@pytest.mark.kernels
def test_bits_are_independent():
    first, *others = (
        kept_bits(1 << 18, 0.25, *state).float() for state in [(1, 0), (1, 4), (2, 0)]
    )
    assert first.mean() == pytest.approx(0.75, abs=0.005)
    for other in [*others, *(first.roll(step) for step in (1, 16, 512))]:
        assert torch.corrcoef(torch.stack([first, other]))[0, 1].abs() < 0.01


def test_the_returned_state_gives_the_mask(operands):
    torch.npu.manual_seed(5)
    calls = [attend(*operands) for _ in range(2)]
    assert [call[4:] for call in calls] == [(5, 0, 3200), (5, 4, 3200)]
    for out, *_, seed, offset, count in calls:
        assert torch.equal(out.cpu().flatten() > 0, kept_bits(count, 0.25, seed, offset).bool())


def test_a_given_mask_must_fit_its_seed(operands):
    mask = torch_npu._npu_dropout_gen_mask(operands[0], [1, 2, 40, 40], 0.25, 7, 8)
    given = attend(*operands, dropout_mask=mask, seed=7, offset=8)[0]
    assert torch.equal(given, attend(*operands, seed=7, offset=8)[0])
    with pytest.raises(RuntimeError, match="dropout_mask must be"):
        attend(*operands, dropout_mask=mask, seed=8, offset=8)


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_drops_what_forward_dropped(operands, compiled):
    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    outs = [function(*operands)[0] for _ in range(2)]
    assert not torch.equal(*outs)
    for out in outs:
        (grad,) = torch.autograd.grad(out.sum(), operands[1])
        torch.testing.assert_close(grad[..., 0], out.sum(2))
