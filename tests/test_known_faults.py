"""Kinds of fault that have been reported against this and other device backends."""

import copy
import io
import json
import warnings
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import torch_npu
from tests import torch_features
from tests.support import assert_rounded_once, run_python

# Packed sequences of growing length, upsampling by odd factors and activations at their boundaries
# are with their kernels' tests.


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}])
def test_adam_on_a_transposed_parameter(options):
    start, results = torch.randn(5, 7), []
    for device in ("cpu", "npu"):
        parameter = nn.Parameter(start.to(device, copy=True).t())
        optimizer = torch.optim.Adam([parameter], lr=0.1, **options)
        for _ in range(3):
            optimizer.zero_grad()
            parameter.pow(2).sum().backward()
            optimizer.step()
        results.append(parameter.detach().cpu())
    torch.testing.assert_close(*results)
    assert not torch.equal(results[1], start.t())


def test_uniform_on_every_second_column():
    host, device = torch.zeros(4, 6), torch.zeros(4, 6, device="npu")
    for tensor in (host, device):
        tensor[:, ::2].uniform_(1, 2)
    assert torch.equal(device.cpu(), host)
    assert device[:, ::2].all()
    assert not device[:, 1::2].any()


def test_abs_and_isfinite():
    x = torch.tensor([[-1.0, torch.inf], [torch.nan, 2]], device="npu")
    assert x.abs()[0].tolist() == [1, torch.inf]
    assert x.isfinite().tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize(("size", "warns"), [(0, 0), (2, 1), (50, 1)])
def test_out_of_the_wrong_size(size, warns):
    x, out = torch.ones(2, 3, device="npu"), torch.empty(size, device="npu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.add(x, x, out=out) is out
    assert out.tolist() == [[2] * 3] * 2
    assert ["was resized" in str(warning.message) for warning in caught] == [True] * warns


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_checkpointing(reentrant):
    model = nn.Sequential(nn.Linear(9, 9), nn.Dropout(), nn.Linear(9, 9), nn.Dropout()).npu()
    x, grads = torch.randn(4, 9, device="npu", requires_grad=True), []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x.grad = None
        run(x).sum().backward()
        grads.append(x.grad)
    assert torch.equal(*grads)


@pytest.mark.parametrize(
    ("location", "device"),
    [
        (None, "npu:0"),
        ("cpu", "cpu"),
        ("npu:1", "npu:1"),
        ("npu", "npu:0"),
        (torch.device("npu", 1), "npu:1"),
        ({"npu:0": "npu:1"}, "npu:1"),
        (lambda storage, tag: storage, "cpu"),
        (lambda storage, tag: storage.npu(1), "npu:1"),
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoint_locations(location, device, zipped):
    base, file = torch.arange(6.0, device="npu"), io.BytesIO()
    torch.save([base, base[2:]], file, _use_new_zipfile_serialization=zipped)
    file.seek(0)
    whole, view = torch.load(file, map_location=location, weights_only=True)
    assert (whole.device, view.tolist()) == (torch.device(device), [2, 3, 4, 5])
    assert view.data_ptr() == whole[2:].data_ptr()


def test_checkpoint_loads_without_this_package(tmp_path):
    torch.save({"x": torch.ones(2, 2, device="npu")}, tmp_path / "file")
    code = f"""
        import torch
        assert not hasattr(torch, "npu")
        assert torch.load({str(tmp_path / "file")!r}, "cpu", weights_only=True)["x"].sum() == 4
    """
    run_python(code, TORCH_DEVICE_BACKEND_AUTOLOAD="0")


def test_pinned_memory():
    batches = list(DataLoader(torch.ones(8, 3), batch_size=4, num_workers=2, pin_memory=True))
    for pinned in (torch.ones(4).pin_memory(), torch.ones(4, pin_memory=True), *batches):
        assert pinned.is_pinned()
        assert pinned[1:].is_pinned()
        assert pinned.npu(non_blocking=True).all()
    assert not torch.ones(4).is_pinned()


def test_error_during_backward_is_catchable():
    x = torch.ones(2, device="npu", requires_grad=True)
    y = x * 2
    y.register_hook(lambda grad: grad @ grad.new_ones(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        y.sum().backward()
    x.sum().backward()
    assert x.grad.tolist() == [1, 1]


@pytest.mark.parametrize("attempt", range(3))
def test_script_that_ends_on_backward_exits_cleanly(attempt):
    code = "import torch; torch.ones(99, device='npu', requires_grad=True).exp().sum().backward()"
    assert run_python(code).stderr == ""


def test_autocast_and_an_infinite_gradient():
    model, x = nn.Linear(3, 3).npu(), torch.ones(2, 3, device="npu")
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler("npu")
    before = model.weight.clone()
    with torch.autocast("npu"):
        y = model(x)
        assert (y.dtype, y.relu().dtype, x.relu().dtype) == (torch.half, torch.half, torch.float)
    scaler.scale(y.sum() * torch.inf).backward()
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(model.weight, before)
    assert scaler.get_scale() == 2**15


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_linear_lstm_linear(dtype, tolerance):
    def gradients(layers, x):
        first, lstm, last = layers
        return torch.autograd.grad(last(lstm(first(x))[0]).pow(2).sum(), layers.parameters())

    layers, x = (
        nn.ModuleList([nn.Linear(3, 8), nn.LSTM(8, 8), nn.Linear(8, 2)]),
        torch.randn(5, 4, 3),
    )
    actual = gradients(copy.deepcopy(layers).to("npu", dtype), x.to("npu", dtype))
    for grad, exact in zip(actual, gradients(layers.double(), x.double()), strict=True):
        assert grad.all()
        assert (grad.cpu() - exact).norm() < tolerance * exact.norm()


def test_packed_lstm_does_linear_work():
    # Bytes allocated stand in for time: the quadratic fault is a full-size gradient for each step.
    def bytes_allocated(length):
        packed = nn.utils.rnn.pack_sequence([torch.ones(n, 8).npu() for n in (length, length // 2)])
        torch.npu.reset_accumulated_memory_stats()
        lstm(packed)[0].data.sum().backward()
        return torch.npu.memory_stats()["requested_bytes.all.allocated"]

    lstm = nn.LSTM(8, 8).npu()
    short = bytes_allocated(100)
    assert bytes_allocated(1000) <= 10 * short
    assert bytes_allocated(2000) <= 20 * short


@pytest.mark.parametrize(("length", "before", "after"), [(256, 150, 0), (128, 8, 40), (300, 3, 0)])
def test_sliding_window_attention_s_query_gradient(length, before, after):
    q, k, v, grad = torch.randn(4, 1, 1, length, 16)
    distance = torch.arange(length) - torch.arange(length)[:, None]
    seen = (distance >= -before) & (distance <= after)
    exact, query = q.double().requires_grad_(), q.npu().requires_grad_()
    F.scaled_dot_product_attention(exact, k.double(), v.double(), seen).backward(grad.double())
    window = {"sparse_mode": 4, "pre_tockens": before, "next_tockens": after}
    mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()
    results = torch_npu.npu_fusion_attention(
        query, k.npu(), v.npu(), 1, "BNSD", scale=0.25, atten_mask=mask, **window
    )
    results[0].backward(grad.npu())
    assert_rounded_once(query.grad, exact.grad, torch.float32)


@pytest.mark.parametrize(("value", "eps"), [(0.7, 1e-12), (1000.1, 1e-5), (100000.1, 1e-5)])
@pytest.mark.parametrize("width", [7, 768, 5000])
def test_layer_norm_of_a_constant_row_is_zero(value, eps, width):
    assert not F.layer_norm(torch.full((1, width), value).npu(), [width], eps=eps).any()


def test_addmm_with_alpha_0_reads_no_operands():
    x = torch.ones(4, 4).npu()
    assert torch.equal(torch.addmm(x, x * torch.inf, x, alpha=0), x)


def test_a_list_with_gaps_is_multiplied_by_the_unrounded_number():
    exact = torch.randn(2000).half().double()
    x = exact.half().npu()[::2]
    torch._foreach_mul_([x], 0.3)
    assert_rounded_once(x, exact[::2] * 0.3, torch.float16)


def test_threads_do_not_round_their_shares_of_a_sum(threads):
    threads(2)
    x = torch.cat([torch.ones(100_001), -torch.ones(100_000)]).half().npu()
    assert x.sum().item() == x[None].sum(1).item() == 1


def test_histc_takes_integers():
    counts = torch.histc(torch.tensor([0, 1, 1, 3], dtype=torch.int32).npu(), 4, min=0, max=3)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 2, 0, 1])


@pytest.mark.parametrize(
    "add",
    [
        lambda table, index, rows: table.index_add_(0, index, rows),
        lambda table, index, rows: table.index_put_((index,), rows, accumulate=True),
        lambda table, index, rows: table.scatter_add_(0, index[:, None].expand_as(rows), rows),
    ],
    ids=["index_add_", "index_put_", "scatter_add_"],
)
def test_adding_to_one_row_in_half_precision_keeps_its_digits_and_copies_no_table(add):
    table = torch.zeros(50_000, 64, dtype=torch.bfloat16).npu()
    index, rows = torch.full([512], 3).npu(), table.new_ones(512, 64)
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    assert add(table, index, rows) is table
    assert torch.npu.max_memory_allocated() - before < table.nbytes // 10
    assert table[3].tolist() == [512] * 64 and table.count_nonzero() == 64


def test_bags_and_segments_in_half_precision_keep_their_digits():
    table = torch.zeros(2, 1, dtype=torch.bfloat16).npu().requires_grad_()
    F.embedding_bag(torch.zeros(512, 1).long().npu(), table, mode="sum").sum().backward()
    assert table.grad.tolist() == [[512], [0]]
    lengths = torch.tensor([512]).npu()
    assert torch.segment_reduce(table.new_ones(512), "sum", lengths=lengths).item() == 512


def test_group_norm_silu_has_a_gradient_with_a_bias_alone():
    x, bias = torch.randn(2, 4, 3).double(), torch.randn(4).double().requires_grad_()
    F.silu(F.group_norm(x, 2) + bias[:, None]).sum().backward()
    own = bias.detach().float().npu().requires_grad_()
    torch_npu.npu_group_norm_silu(x.float().npu().requires_grad_(), None, own, 2)[
        0
    ].sum().backward()
    assert_rounded_once(own.grad, bias.grad, torch.float32)


def test_depth_groups_refuse_an_input_that_is_too_wide():
    weights = [torch.ones(9, 5).npu(), torch.ones(31, 5).npu()]
    with pytest.raises(RuntimeError, match="must add up to the 100 columns"):
        torch_npu.npu_grouped_matmul([torch.ones(3, 100).npu()], weights, group_type=2)


def test_a_client_may_point_torch_accelerator_at_the_device(monkeypatch):
    torch_features.MEMORY_INFO.require()
    for name in ("empty_cache", "reset_peak_memory_stats", "current_stream", "synchronize"):
        monkeypatch.setattr(torch.accelerator, name, getattr(torch.npu, name))
        getattr(torch.accelerator, name)()
    monkeypatch.setattr(torch.accelerator, "get_memory_info", torch.npu.mem_get_info)
    torch.ones(1 << 20, device="npu")
    free, _ = torch.accelerator.get_memory_info()
    torch.accelerator.empty_cache()
    assert torch.accelerator.get_memory_info()[0] > free


def test_writing_to_a_lazy_clone_keeps_each_storage_on_its_device():
    original = torch.ones(2, device="npu:1")
    first, second = original._lazy_clone(), original._lazy_clone()
    assert {x.add_(1).untyped_storage().device for x in (first, original, second)} == {
        original.device
    }


def test_an_empty_tensor_can_still_grow_after_it_was_sent():
    empty = torch.empty(0, device="npu")
    for tensor in (empty, ForkingPickler.loads(ForkingPickler.dumps(empty))):
        assert torch.add(torch.ones(2).npu(), 1, out=tensor).tolist() == [2, 2]


def test_a_trace_keeps_a_quote_in_a_name(tmp_path):
    handler = torch_npu.profiler.tensorboard_trace_handler(tmp_path)
    with torch_npu.profiler.profile(on_trace_ready=handler), torch.profiler.record_function('"a",'):
        torch.ones(2).npu()
    (trace,) = tmp_path.glob("*/*/trace_view.json")
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert '"a",'.replace('"', torch_features.QUOTE_IN_TRACE) in names


def test_attention_s_flops_are_counted():
    x = torch.ones(2, 3, 5, 8).npu()
    with FlopCounterMode(display=False) as counter:
        F.scaled_dot_product_attention(x, x, x)
    assert counter.get_total_flops() == 2 * (2 * 2 * 3 * 5 * 5 * 8)


def test_an_unknown_option_warns():
    with pytest.warns(UserWarning, match="'ALLOW_INTERNAL_FORMATS' is no option"):
        torch.npu.set_option({"ALLOW_INTERNAL_FORMATS": "enable"})
