"""Where fake tensors would be wrong about the device's operators."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import softnpu._C as _C
from softnpu._backend import compat

_LIBRARIES = {
    space: torch.library.Library(space, "FRAGMENT") for space in ("aten", "npu", "atb", "softnpu")
}
# PyTorch infers CUDA's results for these on any device but the CPU, whose kernels they run.
_AS_ON_THE_CPU = [
    "_embedding_bag",
    "_embedding_bag_forward_only",
    "max_unpool2d",
    "nonzero_static",
    "pixel_shuffle",
    "pixel_unshuffle",
]
# Likewise, but their second and third results are statistics, in the dtype of the parameters.
_NORMS = [
    "_batch_norm_no_update",
    "_batch_norm_with_update",
    "_batch_norm_with_update_functional",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit.no_stats",
    "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit_no_training",
    "native_batch_norm",
    "native_layer_norm",
]
# PyTorch infers the strides of these from a decomposition, and not from any kernel.
_CONTIGUOUS = ["_log_softmax_backward_data", "native_layer_norm_backward"]
_ATTENTION = "aten::_scaled_dot_product_fused_attention_overrideable"


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _npu_in(tree: Any) -> torch.device | None:
    return next((x.device for x in _tensors_in(tree) if x.device.type == "npu"), None)


def _on_one_device(mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Fake tensors refuse a call on two devices, but lists of lengths may be on the CPU."""
    if device := _npu_in((args, kwargs)):
        with mode:
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(device), (args, kwargs))
    return mode.__torch_dispatch__(op, types, args, kwargs)


def _relabelled(mode: FakeTensorMode, tree: Any, device: torch.device | str) -> Any:
    def relabel(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    with mode:
        return tree_map_only(Tensor, relabel, tree)


def _as_on_the_cpu(mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not (device := _npu_in(args[0])):
        return mode.__torch_dispatch__(op, types, args, kwargs)
    results = mode.__torch_dispatch__(op, types, *_relabelled(mode, (args, kwargs), "cpu"))
    return _relabelled(mode, results, device)


def _norm(mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    results = _as_on_the_cpu(mode, op, types, args, kwargs)
    if not _npu_in(args[0]) or not (parameters := _tensors_in(args[1:])):
        return results
    with mode:
        return results[0], *(x.to(parameters[0].dtype) for x in results[1:3]), *results[3:]


def _contiguous(mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    results = mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        return tree_map_only(Tensor, Tensor.contiguous, results) if _npu_in(args[0]) else results


def _attention(mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """The result has the query's order of dimensions. See csrc/ops/aten/attention.cpp."""
    inferred: Any = mode.__torch_dispatch__(op, types, args, kwargs)
    (result, *others), query = inferred, args[0]
    with mode:
        if result.shape == query.shape:
            return torch.empty_like(query), *others
        order = sorted(range(4), key=lambda dim: query.stride(dim) or math.inf)[::-1]
        options = {"dtype": query.dtype, "device": query.device}
        return torch.empty_permuted(result.shape, order, **options), *others


def _attention_backward(mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    with mode:
        return *map(torch.empty_like, args[1:4]), None


def register_rules() -> None:
    """Give fake results the devices, strides and dtypes that the kernels give."""
    declared = _C.declared_operators()
    rules = {name: _on_one_device for name in declared if declared[name]["host_tensors"]}
    rules |= {f"aten::{name}": _as_on_the_cpu for name in _AS_ON_THE_CPU}
    rules |= {f"aten::{name}": _norm for name in _NORMS}
    rules |= {f"aten::{name}": _contiguous for name in _CONTIGUOUS}
    if not compat.INFERS_FUSED_ATTENTION:
        rules |= {_ATTENTION: _attention, f"{_ATTENTION}_backward": _attention_backward}
    for name, rule in rules.items():
        library = _LIBRARIES[name.partition("::")[0]]
        torch.library.register_torch_dispatch(name, FakeTensorMode, rule, lib=library)


def give_convolutions_the_kernel_s_strides() -> None:
    """PyTorch takes any plug-in's result to be contiguous. See csrc/ops/aten/convolution.cpp."""
    original = torch._C._conv_determine_backend_memory_format

    def format_of_results(input: Tensor, weight: Tensor, backend: Any) -> torch.memory_format:
        if input.device.type != "npu":
            return original(input, weight, backend)
        own = suggest_memory_format(input)
        return suggest_memory_format(weight) if own == torch.contiguous_format else own

    torch._C._conv_determine_backend_memory_format = format_of_results
