"""Attention by its definition, one sequence at a time."""

from itertools import accumulate, pairwise

import einops
import torch

UNLIMITED = 2**31 - 1
PATTERNS = {
    "BSH": "b s (n d)",
    "SBH": "s b (n d)",
    "BSND": "b s n d",
    "BNSD": "b n s d",
    "NBSD": "n b s d",
    "TND": "(b s) n d",
    "NTD": "n (b s) d",
}


def to_heads(tensor, layout, heads):
    sizes = {"b": 1} if "T" in layout else {}
    return einops.rearrange(tensor, f"{PATTERNS[layout]} -> b n s d", n=heads, **sizes)


def from_heads(tensor, layout):
    return einops.rearrange(tensor, f"b n s d -> {PATTERNS[layout]}").contiguous()


def triangle(size=32):
    return torch.ones(size, size, dtype=torch.bool).triu(1)


def slices(ends):
    """Of cumulative lengths, which may end in zeros."""
    return [slice(*pair) for pair in pairwise(accumulate([0, *ends], max))]


def band(queries, keys, mode, before=UNLIMITED, after=UNLIMITED):
    """What a sparse mode hides besides its mask."""
    before, after = {1: (UNLIMITED,) * 2, 2: (UNLIMITED, 0), 3: (UNLIMITED, 0)}.get(
        mode, (before, after)
    )
    own = torch.arange(queries)[:, None] + (keys - queries if mode >= 3 else 0)
    distance = torch.arange(keys) - own
    return (distance < -before) | (distance > after)


def hiding(mask):
    return torch.zeros(mask.shape, dtype=torch.float64).masked_fill(mask.bool(), -torch.inf)


def attend(query, key, value, scale, bias=0.0, sink=None, kept=1.0):
    """Of [heads, rows, width]. Returns the result, the largest score and the sum of weights."""
    group = query.size(0) // key.size(0)
    key, value = (x.repeat_interleave(group, 0) for x in (key, value))
    scores = query @ key.mT * scale + bias
    last = scores.new_full((len(query),), -torch.inf) if sink is None else sink
    scores = torch.cat([scores, last.view(-1, 1, 1).expand(-1, query.size(1), 1)], -1)
    largest = scores.detach().amax(-1, keepdim=True)
    weights = (scores - largest.nan_to_num(neginf=0)).exp()
    total = weights.sum(-1, keepdim=True)
    return (weights[..., :-1] / total.clamp_min(1e-30) * kept) @ value, largest, total.detach()


def attend_each(query, value_width, sequences):
    """`sequences` yields a batch entry, its rows of `query`, and attend's other arguments."""
    shape = query.shape[:3]
    results = [
        query.new_zeros((*shape, value_width)),
        query.new_full((*shape, 1), -torch.inf),
        query.new_zeros((*shape, 1)),
    ]
    for entry, rows, *arguments in sequences:
        for whole, part in zip(results, attend(query[entry, :, rows], *arguments), strict=True):
            whole[entry, :, rows] = part
    return results


def by_head(statistic, ends):
    """Packed [tokens, heads, n] in the chip's order: within a sequence, head by head."""
    stored = statistic.clone()
    for rows in slices(ends):
        stored[rows] = statistic[rows].transpose(0, 1).reshape(statistic[rows].shape)
    return stored


def gathered(cache, blocks, length):
    """From [blocks, heads, rows, width] to [heads, length, width]."""
    rows = cache.size(2)
    used = blocks[: -(-length // rows)].long()
    return cache[used].transpose(0, 1).flatten(1, 2)[:, :length]


def block_table(lengths, rows, blocks):
    """Shuffled blocks, and -1 after a sequence's last."""
    free = torch.randperm(blocks).tolist()
    table = torch.full((len(lengths), -(-max(lengths) // rows) + 1), -1, dtype=torch.int32)
    for sequence, length in enumerate(lengths):
        for block in range(-(-length // rows)):
            table[sequence, block] = free.pop()
    return table


def gradients(function, arguments, names, grad):
    """Of the first result, by the arguments named. An absent one's is empty."""
    leaves = {n: arguments[n].detach().requires_grad_() for n in names if n in arguments}
    out = function(**arguments | leaves)[0]
    found = torch.autograd.grad(out, list(leaves.values()), grad, materialize_grads=True)
    return tuple(dict(zip(leaves, found, strict=True)).get(name) for name in names)


def widened(sample):
    return {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in sample.items()
    }
