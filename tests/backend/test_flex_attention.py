import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("prepare", [lambda f: f, torch.compile], ids=["eager", "compiled"])
def test_results_and_gradients(prepare):
    exact = [torch.randn(1, 2, 20, 16).double().requires_grad_() for _ in range(3)]
    operands = [x.detach().float().npu().requires_grad_() for x in exact]
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 20, 20, device="npu")
    result = prepare(flex_attention)(*operands, lambda score, *_: 2 * score, mask)
    expected = F.scaled_dot_product_attention(*exact, is_causal=True, scale=0.5)
    torch.testing.assert_close(
        [result, *torch.autograd.grad(result.square().sum(), operands)],
        [expected, *torch.autograd.grad(expected.square().sum(), exact)],
        rtol=1e-4,
        atol=1e-4,
        check_device=False,
        check_dtype=False,
    )


@pytest.mark.filterwarnings("ignore")
def test_autocast():
    x = torch.randn(1, 1, 16, 16).npu()
    with torch.autocast("npu", torch.bfloat16):
        assert flex_attention(x, x, x).dtype == torch.bfloat16
