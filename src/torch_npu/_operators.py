"""Finds the operators that the compiled module defines in `torch.ops.npu`."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from softnpu import _C

_LIBRARIES = {
    space: torch.library.Library(space, "FRAGMENT") for space in ("npu", "atb", "softnpu")
}


def find_operators() -> dict[str, Callable[..., Any]]:
    names = {
        name.removeprefix("npu::").partition(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("npu::")
    }
    return {name: getattr(torch.ops.npu, name) for name in sorted(names)}


def _fake_on_one_device(mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    devices = (x.device for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
    if device := next((device for device in devices if device.type == "npu"), None):
        with mode:
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(device), (args, kwargs))
    return mode.__torch_dispatch__(op, types, args, kwargs)


def allow_fake_host_tensors() -> None:
    """Fake tensors refuse a call on two devices, but lists of lengths may be on the CPU."""
    for name in _C.operators_with_host_tensors():
        library = _LIBRARIES[name.partition("::")[0]]
        torch.library.register_torch_dispatch(
            name, FakeTensorMode, _fake_on_one_device, lib=library
        )
