"""The operators of Ascend's transformer library that are not in `torch_npu` itself."""

from typing import Any

import torch
from torch import Tensor

__all__ = ["npu_multi_head_latent_attention", "npu_paged_cache_load", "npu_ring_mla"]


def _into(name: str, target: Tensor | None, result: Tensor) -> Tensor:
    if target is None:
        return result
    if (target.shape, target.dtype) != (result.shape, result.dtype):
        raise ValueError(
            f"{name} must be {result.dtype} of {result.shape}, "
            f"but is {target.dtype} of {target.shape}"
        )
    return target.copy_(result)


def npu_multi_head_latent_attention(
    *arguments: Any, output: Tensor | None = None, **options: Any
) -> Tensor:
    """Latent attention of one new token for each sequence, over paged caches."""
    return _into(
        "output", output, torch.ops.atb.npu_multi_head_latent_attention(*arguments, **options)
    )


def npu_ring_mla(
    *arguments: Any, output: Tensor | None = None, softmax_lse: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """Latent attention over one more part of the keys, joined with `pre_out` and `prev_lse`."""
    out, log_sum = torch.ops.atb.npu_ring_mla(*arguments, **options)
    return _into("output", output, out), _into("softmax_lse", softmax_lse, log_sum)


def npu_paged_cache_load(
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    *,
    seq_starts: Tensor | None = None,
    cumsum: bool = False,
    key: Tensor | None = None,
    value: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gather each sequence's keys and values from paged caches, one sequence after another."""

    def target(given: Tensor | None, cache: Tensor) -> Tensor:
        if given is not None:
            return given
        return cache.new_empty(
            int(context_lens[-1] if cumsum else context_lens.sum()), *cache.shape[2:]
        )

    results = target(key, key_cache), target(value, value_cache)
    torch.ops.npu.npu_gather_pa_kv_cache(
        key_cache,
        value_cache,
        block_table,
        context_lens,
        *results,
        seq_offset=seq_starts,
        is_seq_lens_cumsum=cumsum,
    )
    return results
