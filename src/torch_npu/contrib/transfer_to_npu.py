"""Importing this module makes the process take "cuda" for "npu", and "nccl" for "hccl"."""

from softnpu._backend.patches.transfer_to_npu import redirect_cuda as _redirect_cuda

__all__: list[str] = []

_redirect_cuda()
