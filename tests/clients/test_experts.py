"""A mixture of four experts on the seven training operators, by LLaMA-Factory's NPU kernels."""

import sys

import pytest
import torch
import transformers
from transformers.models.qwen3_moe import modeling_qwen3_moe

from tests.clients.jobs import APART, SIZES, assert_each_close, counting, gradients, language_model
from tests.clients.observe import ATTENTION, assert_ran, observe

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="LLaMA-Factory needs 3.11")

KERNELS = "npu_fused_moe,npu_fused_rmsnorm,npu_fused_rope,npu_fused_swiglu"
OPERATORS = ATTENTION | {
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_swiglu",
    "npu_grouped_matmul",
    "npu_moe_token_permute",
    "npu_moe_token_unpermute",
}


@pytest.fixture
def fuse(monkeypatch):
    monkeypatch.syspath_prepend(APART)
    from llamafactory.v1.plugins.model_plugins.kernels.interface import apply_default_kernels

    # The rotary kernel replaces this function for the whole process.
    original = modeling_qwen3_moe.apply_rotary_pos_emb
    yield lambda model: apply_default_kernels(model, KERNELS)
    modeling_qwen3_moe.apply_rotary_pos_emb = original


def experts(device, dtype, chosen):
    config = transformers.Qwen3MoeConfig(
        **SIZES,
        architectures=["Qwen3MoeForCausalLM"],
        num_experts=4,
        num_experts_per_tok=chosen,
        moe_intermediate_size=32,
        norm_topk_prob=True,
    )
    return language_model(device, config).to(dtype)


def backward(model):
    tokens = torch.stack([counting(start, 24) for start in (0, 30, 60)]).to(model.device)
    mask = torch.ones_like(tokens)
    mask[1, 17:] = 0
    loss = model(tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100)).loss
    loss.backward()
    return loss.item()


# In bf16 every token visits every expert, since rounding could change a close choice.
@pytest.mark.parametrize(
    ("dtype", "chosen", "tolerance"),
    [(torch.float32, 2, 1e-5), (torch.bfloat16, 4, 0.03)],
    ids=["fp32", "bf16"],
)
def test_loss_and_gradients_match_the_unfused_model(fuse, dtype, chosen, tolerance):
    reference = experts("cpu", dtype, chosen).float()
    expected = backward(reference)
    model = fuse(experts("npu", dtype, chosen))
    with observe() as seen:
        loss = backward(model)
    assert_ran(seen, OPERATORS)
    assert loss == pytest.approx(expected, rel=tolerance / 10)
    assert_each_close(gradients(model), gradients(reference), tolerance)
