"""Sends device storages through torch.multiprocessing. Both processes then see the same memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing import reductions

import softnpu._C as _C


def _empty_storage(index: int) -> torch.UntypedStorage:
    return torch.empty(0, device=f"npu:{index}").untyped_storage()


def _rebuild(host: torch.UntypedStorage, index: int) -> torch.UntypedStorage:
    storage = _empty_storage(index)
    _C.place_in(storage, host)
    return storage


def reduce_storage(storage: torch.UntypedStorage) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """How to rebuild `storage` in another process. Its bytes move to shared memory first."""
    if storage.device.type != "npu":
        return reductions.reduce_storage(storage)  # type: ignore[no-any-return]
    if storage.nbytes() == 0:
        return _empty_storage, (storage.device.index,)  # nothing to share, so it can still grow
    host = _C.placement_of(storage)
    if host is None:
        host = storage.cpu().share_memory_()
        _C.place_in(storage, host)
    return _rebuild, (host, storage.device.index)
