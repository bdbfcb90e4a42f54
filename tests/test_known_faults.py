"""Kinds of fault that have been reported against other device backends."""

import copy
import io
import warnings

import pytest
import torch
from support import run_python
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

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
