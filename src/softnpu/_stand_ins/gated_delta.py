"""fla_npu's recurrent gated delta rule, on torch_npu's. It never waits, so graphs capture it."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _slot_of_each_token(indices: Tensor, lengths: Tensor, tokens: int) -> Tensor:
    """From [sequences, slots], where a sequence's tokens take the first slots of its row."""
    ends = lengths.cumsum(0)
    token = torch.arange(tokens, device=indices.device)
    sequence = torch.searchsorted(ends, token, right=True).clamp(max=len(lengths) - 1)
    place = token - (ends - lengths)[sequence]
    return indices[sequence, place.clamp(max=indices.size(1) - 1)]


def recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None = None,
    g: Tensor | None = None,
    gk: Tensor | None = None,
) -> Tensor:
    """As torch_npu's, but `actual_seq_lengths` starts with the position of the first token."""
    tokens, lengths = len(query), actual_seq_lengths[1:]
    order = (torch.arange(tokens, device=query.device) + actual_seq_lengths[0]) % tokens
    if ssm_state_indices.dim() == 2:
        slots = _slot_of_each_token(ssm_state_indices, lengths, tokens)
    else:
        # A graph's padding has tokens that are in no sequence, and so have no slot.
        slots = F.pad(ssm_state_indices, (0, tokens - len(ssm_state_indices)))[order]
    by_token = {"query": query, "key": key, "value": value, "beta": beta, "g": g, "gk": gk}
    out: Tensor = torch.ops.npu.npu_recurrent_gated_delta_rule(
        **{name: it[order] for name, it in by_token.items() if it is not None},
        state=state,
        scale=scale,
        actual_seq_lengths=lengths,
        ssm_state_indices=slots,
        num_accepted_tokens=None
        if num_accepted_tokens is None
        else num_accepted_tokens[: len(lengths)],
    )
    return out.index_copy(0, order, out)
