"""What upstream adds to torch.distributed."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from softnpu._backend.hccl import is_hccl_available
from softnpu._C import ProcessGroupHCCL

__all__ = [
    "ProcessGroupHCCL",
    "all_gather_into_tensor_uneven",
    "is_available",
    "is_hccl_available",
    "reduce_scatter_tensor_uneven",
]

_make_hccl_premul_sum = dist._make_nccl_premul_sum


def is_available() -> bool:
    """Whether this build of PyTorch has torch.distributed."""
    return dist.is_available()


def _is_support_hccl_comm_name() -> bool:
    return True


def _parts(
    whole: Tensor, rows: Sequence[int] | None, group: dist.ProcessGroup | None
) -> list[Tensor]:
    ranks = dist.get_world_size(group)
    if ranks < 0:  # this process is not in the group, as the collective will warn
        return []
    return list(whole.detach().split_with_sizes(rows or [len(whole) // ranks] * ranks))


def all_gather_into_tensor_uneven(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Rank r gives `output_split_sizes[r]` rows of `output`. By default the parts are equal."""
    return dist.all_gather(_parts(output, output_split_sizes, group), input, group, async_op)


def reduce_scatter_tensor_uneven(
    output: Tensor,
    input: Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Rank r gets `input_split_sizes[r]` reduced rows. By default the parts are equal."""
    return dist.reduce_scatter(output, _parts(input, input_split_sizes, group), op, group, async_op)
