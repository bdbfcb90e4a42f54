"""Registers `hccl` with torch.distributed, and connects the Gloo groups under it."""

import atexit
import copy
import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

import softnpu._C as _C
from softnpu._C import ProcessGroupHCCL


def _find_interface(choice: str) -> str:
    """`choice` lists prefixes. A leading "^" excludes them, and then "=" makes them whole names."""
    excluded, whole = choice.startswith("^"), choice.removeprefix("^").startswith("=")
    listed = tuple(choice.lstrip("^=").split(","))
    names = [name for _, name in socket.if_nameindex()]
    for name in sorted(names, key=lambda name: name == "lo"):
        if (name in listed if whole else name.startswith(listed)) != excluded:
            return name
    raise ValueError(f"HCCL_SOCKET_IFNAME={choice} selects none of the interfaces {names}")


def connect(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroupGloo:
    """The Gloo group that carries one hccl group's traffic. csrc/python/distributed.cpp asks."""
    gloo: Any = dist.ProcessGroupGloo
    # The store may also serve a Gloo group for the CPU.
    store = dist.PrefixStore("hccl", store)
    if address := os.environ.get("HCCL_IF_IP"):
        device = gloo.create_device(hostname=address)
    elif choice := os.environ.get("HCCL_SOCKET_IFNAME"):
        device = gloo.create_device(interface=_find_interface(choice))
    else:
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = gloo._Options()
    options._devices, options._timeout = [device], timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def _create(request: Any, options: object) -> ProcessGroupHCCL:
    if options is None:
        options = ProcessGroupHCCL.Options()
    if not isinstance(options, ProcessGroupHCCL.Options):
        raise TypeError(f"hccl's pg_options must be ProcessGroupHCCL.Options, but got {options!r}")
    options = copy.copy(options)
    options._timeout = request.timeout
    options.group_id = request.group_id
    options.global_ranks_in_group = request.global_ranks_in_group
    return ProcessGroupHCCL(request.store, request.group_rank, request.group_size, options)


def register_hccl() -> None:
    """Make "hccl" a backend that `init_process_group` accepts for npu tensors."""
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
    atexit.register(_C.stop_finishing_collectives)


def is_hccl_available() -> bool:
    """Whether `init_process_group` accepts the backend "hccl"."""
    return "hccl" in dist.Backend.backend_list
