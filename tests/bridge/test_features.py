"""PyTorch's other kinds of tensor and its transforms, on npu against the CPU."""

import copy

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.filterwarnings("ignore")
FEATURES = []


def feature(function):
    """Register a function of a 4 x 4 matrix."""
    FEATURES.append(function)
    return function


def on(x, module):
    return module.to(x.device)


@feature
def sparse_coo(x):
    sparse = x.relu().to_sparse()
    total = (sparse + sparse.t()).mul_(2).coalesce()
    total.values().add_(1)
    moved = sparse.cpu().to(x.device)
    return [total.to_dense(), total.indices(), sparse @ x, torch.sparse.sum(moved), x + sparse]


@feature
def sparse_csr(x):
    sparse = x.relu().to_sparse_csr()
    moved = sparse.cpu().to(x.device).clone().mul_(3)
    return [sparse @ x, sparse.crow_indices(), moved.to_dense(), sparse.to_sparse_coo().to_dense()]


@feature
def sparse_gradients(x):
    embedding = on(x, nn.Embedding(4, 3, sparse=True))
    optimizer = torch.optim.SparseAdam(embedding.parameters())
    embedding(x.argmax(1)).sum().backward()
    optimizer.step()
    sparse = x.relu().to_sparse().requires_grad_()
    torch.sparse.mm(sparse, x).sum().backward()
    return [embedding.weight, sparse.grad.to_dense()]


@feature
def nested(x):
    x.requires_grad_()
    batch = torch.nested.as_nested_tensor([x[:1], x[1:]])
    padded = F.linear(batch, x).relu().softmax(-1).to_padded_tensor(0)
    moved = batch.detach().cpu().to(x.device)
    return [padded, *torch.autograd.grad(padded.pow(2).sum(), x), *moved.mul_(2).unbind()]


@feature
def jagged(x):
    batch = torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged)
    return [F.linear(batch, x).sin().values(), batch.to_padded_tensor(0.0)]


@feature
def encoder_with_padding_mask(x):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    mask = torch.tensor([[False, False], [False, True]], device=x.device)
    with torch.no_grad():
        return on(x, nn.TransformerEncoder(layer, 2)).eval()(x.view(2, 2, 4), None, mask)


@feature
def quantized(x):
    whole = torch.quantize_per_tensor(x, 0.1, 3, torch.quint8)
    scales, zeros = x.new_tensor([0.1, 0.2, 0.3, 0.4]), x.new_zeros(4).long()
    channels = torch.quantize_per_channel(x, scales, zeros, 0, torch.qint8)
    moved = [each.cpu().to(x.device) for each in (whole, channels)]
    results = [whole.t()[1:], whole.relu(), channels, copy.deepcopy(whole), *moved]
    return [whole.int_repr(), channels.q_per_channel_scales(), *(q.dequantize() for q in results)]


@feature
def function_transforms(x):
    def loss(row):
        return F.leaky_relu(x @ row).sin().sum()

    return [torch.vmap(torch.func.grad(loss))(x), torch.func.hessian(loss)(x[0])]


@feature
def transforms_of_attention(x):
    def loss(row):
        return F.scaled_dot_product_attention(*[row.view(1, 1, 2, 2)] * 3).sin().sum()

    return torch.vmap(torch.func.grad(loss))(x)


@feature
def transforms_of_recurrent_layers(x):
    gru = on(x, nn.GRU(4, 3))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(gru(forward_ad.make_dual(x, x.cos()))[0]).tangent
    jacobian = torch.autograd.functional.jacobian(lambda x: gru(x)[0], x, vectorize=True)
    return [tangent, jacobian, torch.func.jacrev(lambda x: gru(x)[0])(x)]


@feature
def torchscript(x):
    model = on(x, nn.Sequential(nn.Conv1d(4, 4, 2), nn.LeakyReLU(), nn.Linear(3, 2)))
    return [torch.jit.script(model)(x), torch.jit.trace(model, x)(x)]


@feature
def attention(x):
    x = x.requires_grad_()[None, None]
    output = F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True)
    return [output, *torch.autograd.grad(output.pow(2).sum(), x)]


@pytest.mark.parametrize("function", FEATURES)
def test_feature(function):
    x, results = torch.randn(4, 4), {}
    for device in ("cpu", "npu:1"):
        torch.manual_seed(0)
        results[device] = tree_leaves(function(x.to(device, copy=True)))
    assert {result.device for result in results["npu:1"]} == {torch.device("npu:1")}
    torch.testing.assert_close(results["npu:1"], results["cpu"], check_device=False)
