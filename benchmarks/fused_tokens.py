"""Rotary embedding and expert routing, forward and backward, against their eager forms."""

import torch

import torch_npu
from benchmarks.harness import Case, Group, random_tensor, with_gradients


def eager_rotary(x, cos, sin, mode):
    if mode == "half":
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-second, first], -1).flatten(-2) * sin


def rotary_case(layout, shape, mode="half", transposed=False, table_gradients=False):
    """If `transposed`, the two middle dimensions lie in memory the other way round."""
    table = [size if letter in "STD" else 1 for letter, size in zip(layout, shape, strict=True)]

    def build(device, dtype):
        rotary = torch_npu.npu_rotary_mul if device == "npu" else eager_rotary
        x = random_tensor(shape, device, dtype)
        if transposed:
            x = x.transpose(1, 2).contiguous().transpose(1, 2)
        tables = [random_tensor(table, device, dtype, table_gradients) for _ in range(2)]
        return with_gradients(
            lambda x: [rotary(x, *tables, mode)],
            [x.requires_grad_()],
            tables if table_gradients else (),
        )

    notes = ", transposed" * transposed + ", all gradients" * table_gradients
    return Case(f"{layout} {' x '.join(map(str, shape))}, {mode}{notes}", build)


def eager_round_trip(tokens, probs, experts):
    order = experts.flatten().argsort(stable=True)
    sources = order // experts.size(1)
    rows = tokens.index_select(0, sources)
    return torch.zeros_like(tokens).index_add(0, sources, rows * probs.flatten()[order, None])


def fused_round_trip(tokens, probs, experts):
    rows, places = torch_npu.npu_moe_token_permute(tokens, experts)
    return torch_npu.npu_moe_token_unpermute(rows, places, probs)


def routing_case(tokens, width, k, experts):
    def build(device, dtype):
        round_trip = fused_round_trip if device == "npu" else eager_round_trip
        choices = torch.rand(tokens, experts).topk(k).indices.to(device)
        inputs = [random_tensor((tokens, n), device, dtype, requires_grad=True) for n in (width, k)]
        return with_gradients(lambda *x: [round_trip(*x, choices)], inputs)

    return Case(f"{tokens} x {width}, {k} of {experts} experts", build)


ROTARY = [
    rotary_case("BSND", (2, 1024, 16, 128)),
    rotary_case("BNSD", (1, 32, 2048, 128), transposed=True),
    rotary_case("BNSD", (4, 8, 256, 64)),
    rotary_case("BNSD", (3, 7, 333, 80), transposed=True),
    rotary_case("SBND", (1024, 2, 8, 128), "interleave"),
    rotary_case("TND", (1531, 5, 74), "interleave"),
    rotary_case("TND", (1531, 5, 74)),
    rotary_case("BSND", (2, 512, 12, 64), table_gradients=True),
]
ROUTING = [
    routing_case(2048, 2048, 2, 8),
    routing_case(1024, 1024, 8, 64),
    routing_case(777, 1001, 3, 13),
    routing_case(4096, 128, 1, 4),
]
GROUPS = [
    Group("rotary", "Rotary embedding", ROTARY),
    Group("routing", "Token permute and unpermute", ROUTING),
]
