"""Runs one call on npu and on the CPU, and checks that they agree."""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float64,
    torch.complex32: torch.complex64,
    torch.complex64: torch.complex128,
}
# For a call that the CPU takes only in a wider dtype: those to try, in turn.
STAND_INS = {dtype: [wider] for dtype, wider in WIDER.items()} | {
    dtype: [torch.int64, torch.float64]
    for dtype in (torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def copied(tree, device):
    """The npu tensors of a tree on `device`, with their strides, offsets and shared storages."""
    storages, copies = {}, {}

    def copy(value):
        if isinstance(value, str | torch.device) and str(value).startswith("npu"):
            return device
        if not isinstance(value, torch.Tensor) or value.device.type != "npu":
            return value
        if id(value) not in copies:
            copies[id(value)] = copy_tensor(value).requires_grad_(value.requires_grad)
        return copies[id(value)]

    def copy_tensor(tensor):
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            return tensor.detach().to(device, copy=True)
        storage = tensor.untyped_storage()
        if storage._cdata not in storages:
            storages[storage._cdata] = torch.UntypedStorage(storage.nbytes(), device=device).copy_(
                storage
            )
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0, device=device).set_(storages[storage._cdata], *geometry)

    return tree_map(copy, tree)


def widened(tree, dtype, wider):
    def widen(value):
        if isinstance(value, torch.Tensor) and value.dtype == dtype:
            return value.detach().to(wider).requires_grad_(value.requires_grad)
        if isinstance(value, torch.Tensor) and dtype.is_complex and value.dtype == dtype.to_real():
            return value.detach().to(wider.to_real()).requires_grad_(value.requires_grad)
        return wider if value is dtype else value

    return tree_map(widen, tree)


def outcome(function, arguments):
    """The results, the arguments afterwards, and the gradients of a weighted sum."""
    torch.manual_seed(0)
    inputs = tensors_in(arguments)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = tree_leaves(function(*arguments))
        outputs = [
            out for out in tensors_in(results) if out.requires_grad and out.layout == torch.strided
        ]
        grads = []
        if outputs and leaves:
            weights = [
                ((torch.arange(out.numel()) % 7 - 2.5) / 4).view(out.shape).to(out)
                for out in outputs
            ]
            grads = torch.autograd.grad(outputs, leaves, weights, allow_unused=True)
    return {"result": results, "argument": inputs, "gradient": grads}


def structure(found):
    """For each result: its strides, where they matter, and the arguments whose memory it shares."""

    def describe(out):
        strides = [stride for size, stride in zip(out.shape, out.stride(), strict=True) if size > 1]
        shared = [i for i, arg in enumerate(found["argument"]) if torch._C._is_alias_of(out, arg)]
        return (strides, shared) if out.numel() else None

    return [describe(out) for out in tensors_in(found["result"]) if out.layout == torch.strided]


def is_as_accurate(actual, expected, exact):
    """Within twice the CPU's own error, or one rounding, of a result in a wider dtype."""
    if actual.shape != exact.shape or actual.dtype != expected.dtype or actual.dtype not in WIDER:
        return False
    actual, expected, exact = (x.detach().cpu().to_dense() for x in (actual, expected, exact))
    rounded = exact.to(actual.dtype)
    finite = rounded.isfinite()
    if not torch.equal(actual.isfinite(), finite):
        return False
    error, cpu_error = ((x.to(exact.dtype) - exact)[finite].abs().max() for x in (actual, expected))
    return (
        error
        <= 2 * cpu_error.nan_to_num() + torch.finfo(actual.dtype).eps * exact[finite].abs().max()
    )


def assert_agreement_with_wider(function, arguments, dtype):
    """For a dtype that the CPU lacks. Returns False if it refuses the wider ones too."""
    for wider in STAND_INS.get(dtype, []):
        try:
            expected = outcome(function, widened(copied(arguments, "cpu"), dtype, wider))
        except Exception:
            continue
        actual = outcome(function, copied(arguments, "npu"))
        # A composite rounds after each of its few steps.
        error = 4 * torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0
        for kind in ("result", "gradient"):
            for got, wanted in zip(
                tensors_in(actual[kind]), tensors_in(expected[kind]), strict=True
            ):
                got, wanted = got.detach().cpu(), wanted.detach()
                wanted = wanted.to(got.dtype).to(wanted.dtype)
                sizes = wanted[wanted.isfinite()].abs()
                scale = sizes.max().item() if error and sizes.numel() else 0
                torch.testing.assert_close(
                    got.to(wanted.dtype), wanted, rtol=0, atol=error * scale, equal_nan=True
                )
        return True
    return False


def assert_agreement(function, arguments, dtype, *, values=True, is_cuda_s=False):
    """Both devices give the same. Returns False if the CPU refuses the call.

    With `is_cuda_s`, the dtype is one that only CUDA has for the call, and the device must too.
    """
    try:
        expected = outcome(function, copied(arguments, "cpu"))
    except Exception:
        return is_cuda_s and values and assert_agreement_with_wider(function, arguments, dtype)
    actual = outcome(function, copied(arguments, "npu"))
    assert structure(actual) == structure(expected), "strides or aliases differ"

    devices = {str(getattr(x, "device", x))[:3] for x in tree_leaves(arguments)}
    asks_for_cpu = "cpu" in devices or "npu" not in devices
    for kind, found in actual.items():
        for index, (got, wanted) in enumerate(zip(found, expected[kind], strict=True)):
            if not isinstance(wanted, torch.Tensor):
                assert got == wanted or (got != got and wanted != wanted), f"{kind} {index} differs"
            elif not values:
                assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            else:
                assert kind != "result" or got.is_npu or asks_for_cpu, "a result left the device"
                try:
                    torch.testing.assert_close(got.cpu(), wanted, equal_nan=True)
                except AssertionError as error:
                    wide = dtype in WIDER and outcome(
                        function, widened(copied(arguments, "cpu"), dtype, WIDER[dtype])
                    )
                    if not (wide and is_as_accurate(got, wanted, wide[kind][index])):
                        raise AssertionError(f"{kind} {index}: {error}") from None
    return True
