"""Runs the device's attention in the ring of `context_parallel`. Loaded right after that."""

import importlib
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from softnpu._backend import compat
from softnpu._backend.patches.sharding import BACKWARD, FORWARD

_ring: Any = importlib.import_module(compat.RING_ATTENTION_MODULE)
_SEQUENCE = 2


def _attend_in_ring(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    given = dict(zip((it.name for it in op._schema.arguments), args, strict=False)) | kwargs
    mesh, placements = given["query"].device_mesh, given["query"].placements
    if placements != (Shard(_SEQUENCE),) or given.get("attn_bias") is not None:
        raise NotImplementedError(
            "context_parallel needs attention without a mask, on tensors that are cut along the "
            "sequence alone"
        )
    if given.get("dropout_p"):
        raise NotImplementedError("context_parallel does not support attention's dropout on npu")
    local = {name: x._local_tensor if isinstance(x, DTensor) else x for name, x in given.items()}
    if op is FORWARD:
        results = _ring._templated_ring_attention(compat.ring_of(mesh), _SEQUENCE, op, **local)
    else:
        results = _ring._templated_ring_attention_backward(
            compat.ring_of(mesh), _SEQUENCE, op, grad_out_name="grad_out", **local
        )
    return tuple(
        DTensor.from_local(x, mesh, placements) if isinstance(x, Tensor) and x.dim() > 0 else x
        for x in results
    )


getattr(_ring, compat.RING_ATTENTION_HANDLERS).update(
    {FORWARD: _attend_in_ring, BACKWARD: _attend_in_ring}
)
