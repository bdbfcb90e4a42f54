"""Lets FlexAttention take npu tensors, in its unfused form. Loaded right after it."""

import importlib
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention

_module: Any = importlib.import_module("torch.nn.attention.flex_attention")
_validate_others = _module._validate_device


def _validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.device.type != "npu":
        _validate_others(query, key, value)


@flex_attention.py_impl(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]
def _under_autocast(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    dtype = torch.get_autocast_dtype("npu")
    operands: Any = [x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value)]
    with torch.autocast("npu", enabled=False):
        return flex_attention(*operands, *rest)


_module._validate_device = _validate_device
