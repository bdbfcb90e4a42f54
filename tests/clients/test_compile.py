"""torch.compile's default backend. Each test compiles C++, which takes seconds."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_npu


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def on_npu(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to("npu", dtype).requires_grad_(grad)


def outcome(function, inputs):
    """The results, the inputs afterwards and their gradients, all from a copy of the inputs."""
    inputs = copy.deepcopy(inputs)
    results = tree_leaves(function(*inputs))
    if followed := [x for x in results if x.requires_grad]:
        torch.manual_seed(1)
        torch.autograd.backward(followed, [torch.randn(x.shape).to(x) for x in followed])
    leaves = tree_leaves(inputs)
    modules = [x for x in leaves if isinstance(x, nn.Module)]
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    tensors += [x for module in modules for x in (*module.parameters(), *module.buffers())]
    return results + tensors + [x.grad for x in tensors if x.requires_grad]


def assert_as_eager(function, *inputs, error=1e-5, **options):
    compiled = torch.compile(function, **{"fullgraph": True} | options)
    for actual, expected in zip(outcome(compiled, inputs), outcome(function, inputs), strict=True):
        scale = expected.abs().max().item() if expected.is_floating_point() else 0
        assert_close(actual, expected, rtol=0, atol=error * scale)


def call(module, *inputs):
    return module(*inputs)


@pytest.mark.parametrize(("dtype", "error"), [(torch.half, 4e-3), (torch.bfloat16, 3e-2)])
def test_half_precision_training(dtype, error):
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0, "gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(20, 32), layer, nn.RMSNorm(32), nn.LogSoftmax(-1))
    assert_as_eager(call, model.to("npu", dtype), torch.randint(20, (2, 9)).npu(), error=error)


def test_autocast():
    def forward(model, x):
        with torch.autocast("npu", torch.bfloat16):
            hidden = model[0](x)
            with torch.npu.amp.autocast():
                return hidden, model[1](hidden), model[2](hidden).softmax(-1)

    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 8)).npu()
    assert_as_eager(forward, model, on_npu(4, 16), error=2e-2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_convolution(layout):
    model = nn.Sequential(
        nn.Conv2d(4, 8, 3, bias=False), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)
    )
    x = torch.randn(2, 4, 12, 12).contiguous(memory_format=layout).npu().requires_grad_()
    assert_as_eager(call, model.npu(), x, error=1e-4)


def test_random_operators_draw_from_their_device():
    @torch.compile(fullgraph=True)
    def draw(x):
        ranks = torch.randint(5, x.shape, device=x.device)
        return F.dropout(x, 0.25), torch.randn_like(x), ranks, torch.empty_like(x).bernoulli_(0.5)

    def states():
        return [torch.get_rng_state(), torch.npu.get_rng_state(0)]

    x = torch.ones(20000, device="npu:1", requires_grad=True)
    torch.npu.manual_seed_all(3)
    others = states()
    dropped, normal, ranks, coins = first = draw(x)
    assert not any(map(torch.equal, first, draw(x)))
    assert_close(states(), others)
    torch.npu.manual_seed_all(3)
    assert_close(draw(x), first, rtol=0, atol=0)

    means = [value.float().mean().item() for value in (dropped == 0, normal**2, ranks, coins)]
    assert means == pytest.approx([0.25, 1, 2, 0.5], rel=0.05)
    dropped.sum().backward()
    assert_close(x.grad, dropped)


def test_fallback_random_repeats_eager_draws():
    def draw(x):
        return F.dropout(x, 0.5), torch.rand_like(x)

    x, results = on_npu(100), []
    for function in (draw, torch.compile(draw, options={"fallback_random": True})):
        torch.manual_seed(2)
        results.append(function(x))
    assert_close(*results)


def test_optimizer_step():
    values, grads = torch.randn(2, 5, 7), torch.randn(3, 2, 5, 7)

    def train(device, wrap):
        parameters = [nn.Parameter(value.to(device, copy=True)) for value in values]
        step = wrap(torch.optim.AdamW(parameters, lr=0.1).step)
        for pair in grads:
            for parameter, grad in zip(parameters, pair, strict=True):
                parameter.grad = grad.to(device)
            step()
        return [parameter.cpu() for parameter in parameters]

    assert_close(train("npu", torch.compile), train("cpu", lambda step: step))


def test_three_devices_in_one_graph():
    def mix(host, first, second, scale):
        moved = (host.sin().to(first.device) + first * scale).to(second.device)
        return (scale * (moved @ second)).cpu() + host, moved.cos(), torch.arange(3, device="npu")

    host, first, second = (
        torch.randn(6, 6).to(device).requires_grad_() for device in ("cpu", "npu:0", "npu:1")
    )
    assert_as_eager(mix, host, first, second, torch.tensor(2.0))


def test_searches_scatters_and_branches():
    def function(x, index):
        branch = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        sums = torch.zeros_like(x).scatter_add(0, index, x)
        return x.t().argmax(), x.t().argmin(keepdim=True), x.cumsum(1), *x.sort(), branch, sums

    inputs = on_npu(33, 40), torch.randint(33, (33, 40)).npu()
    assert_as_eager(function, *tree_map_only(torch.Tensor, lambda x: x.to("npu:1"), inputs))


def test_streams_and_queries():
    def function(x):
        side = torch.npu.Stream()
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            y = x.sin()
        torch.npu.current_stream().wait_stream(side)
        return y + torch.npu.is_available() + torch.npu.device_count() + torch.npu.current_device()

    assert_as_eager(function, on_npu(8), fullgraph=False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_fused_attention_block(dynamic):
    def block(x, gamma, cos, sin, mask):
        heads = torch_npu.npu_rms_norm(x, gamma)[0].unflatten(-1, (2, 16))
        turned = torch_npu.npu_rotary_mul(heads, cos, sin)
        mixed = torch_npu.npu_fusion_attention(
            turned, turned * 0.5, heads, 2, "BSND", atten_mask=mask, scale=0.25
        )[0]
        return torch_npu.npu_swiglu(mixed.flatten(2) + x)

    mask = torch.ones(9, 9, dtype=torch.bool).triu(1).npu()
    inputs = on_npu(3, 9, 32, grad=True), on_npu(32, grad=True), *on_npu(2, 1, 9, 1, 16), mask
    assert_as_eager(block, *inputs, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_fused_experts(dynamic):
    def experts(x, scores, weight):
        probs, chosen = scores.softmax(-1).topk(2)
        tokens, order = torch_npu.npu_moe_token_permute(x, chosen.int())
        counts = (chosen.reshape(-1, 1) == torch.arange(4, device="npu")).sum(0)
        (hidden,) = torch_npu.npu_grouped_matmul(
            [tokens], [weight], group_list=counts, split_item=2, group_type=0, group_list_type=1
        )
        return torch_npu.npu_moe_token_unpermute(hidden.tanh(), order, probs)

    shapes = (10, 16), (10, 4), (4, 16, 8)
    assert_as_eager(experts, *(on_npu(*shape, grad=True) for shape in shapes), dynamic=dynamic)


def test_cache_writers():
    def write(key, keys, values, slots, table, rows):
        before = keys.sum()
        torch_npu._npu_reshape_and_cache(key * 2, key + 1, keys, values, slots)
        torch_npu.npu_scatter_nd_update_(table, rows, key[:, 0].cos())
        return before, keys.sum(), table * 2

    slots = torch.tensor([5, 0, 9], dtype=torch.int32).npu()
    key, *caches, table = (
        on_npu(*shape, dtype=torch.half) for shape in [(3, 2, 16), *[(3, 4, 2, 16)] * 2, (10, 16)]
    )
    with torch.inference_mode():
        assert_as_eager(write, key, *caches, slots, table, slots[:, None] + 0)


def test_cpp_wrapper_is_refused():
    with pytest.raises(Exception, match="cpp_wrapper and AOTInductor are not supported on npu"):
        torch.compile(lambda x: x + 1, options={"cpp_wrapper": True})(on_npu(3))
