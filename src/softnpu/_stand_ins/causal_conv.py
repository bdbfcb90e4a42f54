"""fla_npu's short causal convolution over packed sequences, with a cache of their last tokens.

`x` is [tokens, channels], `weight` [width, channels], and the cache [lines, rows, channels].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_NO_LINE = -1


@triton.jit
def _convolve(
    x, weight, bias, cache, out, starts, lines, has_history, accepted,
    token_stride, line_stride, row_stride, channel_stride, padding_line, null_line,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0)
    line = tl.load(lines + sequence).to(tl.int64)
    start = tl.load(starts + sequence)
    length = tl.load(starts + sequence + 1) - start
    if (line == padding_line) | (line == null_line) | (length == 0):
        return
    channel = tl.arange(0, CHANNELS)
    state = cache + line * line_stride + channel * channel_stride
    tokens = x + start * token_stride + channel
    is_known = True if has_history is None else tl.load(has_history + sequence) != 0
    # Speculation keeps a row for each draft token, and goes on after the last accepted one.
    history_end = WIDTH - 1 + (0 if accepted is None else tl.load(accepted + sequence) - 1)

    for token in range(length):
        total = tl.zeros([CHANNELS], tl.float32)
        if bias is not None:
            total += tl.load(bias + channel)
        for tap in tl.static_range(WIDTH):
            at = token + tap - (WIDTH - 1)
            value = _token(tokens, state, at, history_end, is_known, token_stride, row_stride)
            total += value.to(tl.float32) * tl.load(weight + tap * CHANNELS + channel)
        if SILU:
            total *= tl.sigmoid(total)
        tl.store(out + (start + token) * CHANNELS + channel, total)

    first_kept = length - (WIDTH - 1) if accepted is None else 2 - WIDTH
    for at in range(first_kept, length):
        value = _token(tokens, state, at, history_end, is_known, token_stride, row_stride)
        tl.store(state + (at - first_kept) * row_stride, value)


@triton.jit
def _token(tokens, state, at, history_end, is_known, token_stride, row_stride):
    """Negative positions are those before the sequence's first new token."""
    new = tl.load(tokens + at * token_stride, mask=at >= 0)
    old = tl.load(state + (history_end + at) * row_stride, mask=(at < 0) & is_known, other=0)
    return tl.where(at >= 0, new, old.to(new.dtype))


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache: Tensor,
    starts: Tensor,
    lines: Tensor,
    *,
    has_history: Tensor | None = None,
    accepted: Tensor | None = None,
    activation: str | None,
    skipped: tuple[int | None, int | None],
) -> Tensor:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation must be 'silu', 'swish' or None, but is {activation!r}")
    if (x.dim(), weight.dim(), cache.dim()) != (2, 2, 3) or not x.size(1) == weight.size(
        1
    ) == cache.size(2):
        raise ValueError(
            "x, weight and the cache must be [tokens, channels], [width, channels] and "
            f"[lines, rows, channels], but are {x.shape}, {weight.shape} and {cache.shape}"
        )
    x = x if x.stride(1) == 1 else x.contiguous()
    out = x.new_zeros(x.shape)
    vectors = (
        None if it is None else it.contiguous() for it in (starts, lines, has_history, accepted)
    )
    _convolve[(len(starts) - 1,)](
        x,
        weight.contiguous(),
        None if bias is None else bias.contiguous(),
        cache,
        out,
        *vectors,
        x.stride(0),
        *cache.stride(),
        *(_NO_LINE if line is None else line for line in skipped),
        x.size(1),
        len(weight),
        activation is not None,
    )
    return out


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor | None = None,
    activation: str | None = "silu",
    pad_slot_id: int | None = _NO_LINE,
    null_block_id: int | None = 0,
    head_num: int = 0,
) -> Tensor:
    """For prompts. With `head_num`, the result is [heads, tokens, channels of a head]."""
    if has_initial_state is None:
        has_initial_state = torch.zeros_like(cache_indices)
    out = _run(
        x,
        weight,
        bias,
        conv_states,
        query_start_loc,
        cache_indices,
        has_history=has_initial_state,
        activation=activation,
        skipped=(pad_slot_id, null_block_id),
    )
    return out.unflatten(1, (head_num, -1)).transpose(0, 1).contiguous() if head_num else out


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = 0,
    out: Tensor | None = None,
) -> Tensor:
    """For decoding. Each token is a sequence by default. `max_query_len` is only a hint."""
    if query_start_loc is None:
        query_start_loc = torch.arange(len(x) + 1, device=x.device)
    if conv_state_indices is None:
        conv_state_indices, null_block_id = (
            torch.arange(len(query_start_loc) - 1, device=x.device),
            None,
        )
    result = _run(
        x,
        weight,
        bias,
        conv_state,
        query_start_loc,
        conv_state_indices,
        accepted=num_accepted_tokens,
        activation=activation,
        skipped=(None, null_block_id),
    )
    return result if out is None else out.copy_(result)
