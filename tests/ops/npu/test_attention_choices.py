import torch

import torch_npu
from tests.ops.npu.attention_formulas import widened
from tests.ops.npu.attention_sparse_cases import select, select_samples
from tests.support import assert_rounded_once


def test_a_block_that_is_chosen_twice_counts_twice():
    sample = next(select_samples(torch.float32))
    sample |= {"topk_indices": sample["topk_indices"][..., [0, 1, 0]], "select_block_count": 3}
    out, largest, total = torch_npu.npu_nsa_select_attention(
        **{name: x.npu() if torch.is_tensor(x) else x for name, x in sample.items()}
    )
    expected = select(**widened(sample))
    assert_rounded_once(out, expected[0], torch.float32)
    log_sum = expected[1].exact + expected[2].exact.log()
    assert_rounded_once(largest + total.log(), log_sum, torch.float32)


def test_the_training_layout_may_be_in_lower_case():
    query = torch.randn(2, 5, 32, device="npu")
    lower, upper = (
        torch_npu.npu_fusion_attention(query, query, query, 2, layout)[0]
        for layout in ("sbh", "SBH")
    )
    assert torch.equal(lower, upper)
