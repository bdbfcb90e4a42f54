"""torch.npu.set_sync_debug_mode objects to the calls that CUDA's does."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu

WAITS = [
    "x[0].item()",
    "bool(x.any())",
    "x.tolist()",
    "x.cpu()",
    "host.npu()",
    "x.nonzero()",
    "x.unique()",
    "x.equal(x)",
    "x[mask]",
    "x[host]",
    "x.index_put([mask], x)",
    "F.one_hot(index)",
    "x.repeat_interleave(index)",
    "torch.npu.current_stream().synchronize()",
]
DO_NOT_WAIT = [
    "(x * 2).softmax(0).sum()",
    "host.npu(non_blocking=True)",
    "x.to('npu:1')",
    "x[index]",
    "x.__setitem__(mask, 1.0)",
    "x.__setitem__(0, 1.0)",
    "F.one_hot(index, 4)",
    "x.repeat_interleave(index, output_size=6)",
    "host.sum().item()",
    "torch_npu.npu_cross_entropy_loss(x.expand(4, 4).requires_grad_(), index)[0].backward()",
    "torch.optim.Adam([weight]).step()",
]


@pytest.fixture
def run():
    x, index = torch.ones(4).npu(), torch.arange(4).npu()
    weight = torch.nn.Parameter(x.clone())
    weight.grad = x.clone()
    names = {"x": x, "index": index, "mask": x > 0, "host": torch.arange(4), "weight": weight}

    def run(mode, code):
        torch.npu.set_sync_debug_mode(mode)
        eval(code, names | {"torch": torch, "torch_npu": torch_npu, "F": F})

    yield run
    torch.npu.set_sync_debug_mode("default")


@pytest.mark.parametrize("code", WAITS)
def test_a_wait_warns_or_raises(run, code):
    with pytest.warns(UserWarning, match="called a synchronizing NPU operation"):
        run("warn", code)
    with pytest.raises(RuntimeError, match="called a synchronizing NPU operation"):
        run("error", code)
    assert torch.npu.get_sync_debug_mode() == 2


@pytest.mark.parametrize("code", DO_NOT_WAIT)
def test_other_calls_pass(run, code):
    run(2, code)
