"""Upstream's two variables."""

from tests.support import run_python


def test_the_sanitizer_raises_at_a_race_and_prints_a_missing_record_stream():
    result = run_python(
        """
        import pytest, torch
        from torch.cuda._sanitizer import CUDASanitizerErrors

        side, x = torch.npu.Stream(), torch.ones(8).npu()
        with torch.npu.stream(side):
            x.add_(1)
        for _ in range(3):
            with pytest.raises(CUDASanitizerErrors, match="detected 1 errors"):
                x.mul_(5)
        torch.npu.synchronize()
        assert x.tolist() == [2] * 8
        with torch.npu.stream(side):
            torch.fmax(x.double(), x), x.sum()
        del x
        """,
        TORCH_NPU_SANITIZER="1",
    )
    assert result.stderr.count("error[stream-race]: aten::mul_") == 3
    assert result.stderr.count("missing record_stream") == 1


def test_a_disabled_fallback_raises_before_anything_is_written():
    run_python(
        """
        import pytest, torch

        x = torch.full((3, 2), 5.0, device="npu", requires_grad=True)
        refused = lambda name: pytest.raises(
            RuntimeError, match=f"{name}.*TORCH_NPU_FALLBACK_CPU_DISABLE=1"
        )
        for _ in range(3):
            with refused("aten::lgamma_"):
                x.detach().lgamma_()
        with refused("aten::_embedding_bag_backward"):
            torch.nn.functional.embedding_bag(torch.tensor([[0, 2]]).npu(), x).sum().backward()
        assert torch.maximum(x, x).sum().item() == 30
        torch.fmax(x.cpu(), x.cpu())
        torch.nn.GRU(2, 2).npu()(x)[0].sum().backward()
        """,
        TORCH_NPU_FALLBACK_CPU_DISABLE="1",
    )


def test_a_malformed_switch_is_named():
    result = run_python("import torch_npu", check=False, TORCH_NPU_FALLBACK_CPU_DISABLE="yes")
    assert "TORCH_NPU_FALLBACK_CPU_DISABLE must be 0 or 1, but is 'yes'" in result.stderr
