import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_policies(dtype):
    full, low = torch.rand(4, 4, device="npu"), torch.rand(4, 4, device="npu").to(dtype)
    with torch.autocast("npu", dtype):
        assert {(full @ low).dtype, F.conv1d(full, full[:, :, None]).dtype} == {dtype}
        wide = [low.exp(), low.softmax(0), low.sum(), F.layer_norm(low, [4]), low[0].dot(full[0])]
        assert {x.dtype for x in wide} == {torch.float32}
        assert low.sum(dtype=dtype).dtype == dtype
        assert (full.double() @ full.double()).dtype == torch.float64
        assert (full.cpu() @ full.cpu()).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(full, full)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN, nn.GRUCell, nn.LSTMCell, nn.RNNCell])
def test_recurrent_layers(kind):
    module, x = kind(5, 6).npu(), torch.randn(3, 5, device="npu")
    expected = torch.autograd.grad(tree_leaves(module(x))[0].sum(), module.parameters())
    with torch.npu.amp.autocast():
        assert torch.npu.is_autocast_enabled()
        output = tree_leaves(module(x))[0]
    assert output.dtype == torch.float16
    grads = torch.autograd.grad(output.sum(), module.parameters())
    torch.testing.assert_close(grads, expected, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize(("dynamic", "scale"), [(True, 16), (False, 4)])
def test_scaler_unscales_and_grows(dynamic, scale):
    weight = torch.zeros(1, device="npu", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    scaler = torch.npu.amp.GradScaler(4, growth_interval=1, dynamic=dynamic)
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    restored = torch.npu.amp.GradScaler()
    restored.load_state_dict(scaler.state_dict())
    assert (weight.item(), restored.get_scale()) == (-2, scale)
    assert restored.state_dict()["dynamic"] is dynamic
