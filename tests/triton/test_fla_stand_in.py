"""The stand-in for fla_npu, against PyTorch's convolution and torch_npu's delta rule."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from softnpu._stand_ins.causal_conv import causal_conv1d_fn, causal_conv1d_update
from softnpu._stand_ins.gated_delta import recurrent_gated_delta_rule
from tests.ops.npu.calls import on_device
from tests.ops.npu.gated_delta_cases import recurrent_samples
from tests.support import assert_rounded_once, each_float, random


def integers(*values):
    return torch.tensor(values, dtype=torch.int32, device="npu")


@each_float
@pytest.mark.parametrize("drafts", [0, 2])
def test_a_sequence_in_steps_is_one_convolution(dtype, drafts):
    x, weight, bias = (random(*shape, dtype=dtype) for shape in [(9, 6), (4, 6), (6,)])
    expected = F.silu(F.conv1d(F.pad(x.T, (3, 0)), weight.T[:, None], bias, groups=6)).T
    x, weight, bias = (it.to("npu", dtype) for it in (x, weight, bias))
    cache = torch.randn(3, 3 + drafts, 6).to("npu", dtype)
    before, parts = cache.clone(), []
    # The second sequence is padding.
    for start, end in [(0, 2), (2, 7)]:
        known = integers(start, 0).bool()
        tokens, starts = (
            F.pad(x[start:end], (0, 0, 0, 1)),
            integers(0, end - start, end - start + 1),
        )
        heads = causal_conv1d_fn(
            tokens, weight, bias, cache, starts, integers(2, 0), known, head_num=2
        )
        parts.append(heads.transpose(0, 1).flatten(1)[:-1])
    for token in (7, 8):
        # Each draft is rejected.
        tokens = F.pad(x[token : token + 1], (0, 0, 0, drafts), value=9)
        accepted = integers(1) if drafts else None
        parts.append(
            causal_conv1d_update(
                tokens, cache, weight, bias, "silu", integers(2), accepted, integers(0, len(tokens))
            )[:1]
        )
    assert_rounded_once(torch.cat(parts), expected, dtype)
    assert cache[:2].equal(before[:2])


def test_the_delta_rule_takes_a_row_of_slots_for_each_sequence():
    sample = recurrent_samples(torch.bfloat16)[0]
    ours, theirs = on_device(sample), on_device(sample)
    theirs["actual_seq_lengths"] = integers(1, 3, 0, 1, 2)
    for name in ("query", "key", "value", "beta", "g", "gk"):
        theirs[name] = theirs[name].roll(1, 0)
    theirs["ssm_state_indices"] = integers([4, 0, 8], [3, 3, 3], [2, 3, 3], [1, 7, 3])
    assert (
        recurrent_gated_delta_rule(**theirs)
        .roll(-1, 0)
        .equal(torch_npu.npu_recurrent_gated_delta_rule(**ours))
    )
    assert theirs["state"].equal(ours["state"])
