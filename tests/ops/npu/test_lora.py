"""vllm-ascend's private operators for LoRA."""

import pytest
import torch

from tests.support import assert_rounded_once, each_float, random

ADAPTERS, LENGTHS = torch.tensor([2, -1, 0, 0]), torch.tensor([2, 1, 0, 3])


@each_float
@pytest.mark.parametrize("kind", ["bgmv", "sgmv"])
def test_each_token_gets_its_own_adapter(kind, dtype):
    x, down, up, y = (
        random(*it, dtype=dtype) for it in [(6, 19), (3, 1, 4, 19), (3, 1, 5, 4), (6, 9)]
    )
    of_token = ADAPTERS.repeat_interleave(LENGTHS)
    choice = [it.npu() for it in ([of_token] if kind == "bgmv" else [ADAPTERS, LENGTHS])]
    low_rank, out = torch.zeros(6, 4, device="npu"), y.to("npu", dtype)
    shrink, expand = (getattr(torch.ops._C_ascend, f"{kind}_{it}") for it in ("shrink", "expand"))
    shrink(x.to(out), down.to(out), *choice, low_rank, 0.5)
    expand(low_rank, up.to(out), *choice, out, 3, 5)
    change = 0.5 * (up[of_token, 0] @ down[of_token, 0] @ x[..., None])[..., 0]
    y[:, 3:8] += change * (of_token >= 0)[:, None]
    assert_rounded_once(out, y, dtype)
    with pytest.raises(RuntimeError, match="last column of y"):
        expand(low_rank, up.to(out), *choice, out, 5, 5)
