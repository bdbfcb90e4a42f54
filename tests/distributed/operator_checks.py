"""What each of four ranks asserts about the fused operators that communicate."""

import torch
import torch.distributed as dist

import torch_npu
from tests.support import assert_rounded_once
from tests.torch_features import CAPTURED_COLLECTIVES

RANKS = 4


def group_name(rank):
    return dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)


def check_tokens_reach_their_experts_and_return(rank):
    experts, most = 8, 5
    torch.manual_seed(rank)
    tokens = most - rank
    x, weights = torch.randn(tokens, 16), torch.rand(tokens, 3)
    ids = torch.rand(tokens, experts).argsort()[:, :3].int()
    on_device = x.npu(), ids.npu(), weights.npu()
    group = group_name(rank), RANKS, rank, experts

    def layer(x, ids, weights):
        """Expert e multiplies by e + 1."""
        rows, _, assist, counts, sent, *_ = torch_npu.npu_moe_distribute_dispatch_v2(
            x, ids, *group, global_bs=most * RANKS
        )
        is_second = torch.arange(len(rows), device="npu") >= counts[0]
        results = rows * (2 * rank + 1 + is_second[:, None])
        return torch_npu.npu_moe_distribute_combine_v2(
            results, ids, assist, sent, weights, *group, global_bs=most * RANKS
        )

    def expected(ids):
        return x.double() * (weights * (ids + 1)).sum(1, keepdim=True)

    assert_rounded_once(layer(*on_device), expected(ids), torch.float32)
    if CAPTURED_COLLECTIVES.is_there:
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            out = layer(*on_device)
        on_device[1].copy_(experts - 1 - ids)
        graph.replay()
        assert_rounded_once(out, expected(experts - 1 - ids), torch.float32)


def check_products_with_their_collectives(rank):
    torch.manual_seed(0)
    xs, weights = torch.randn(RANKS, 8, 19).half(), torch.randn(RANKS, 19, 5).half()
    own = xs[rank].npu(), weights[rank].npu(), group_name(rank), RANKS
    summed = (xs.double() @ weights.double()).sum(0).chunk(RANKS)[rank]
    assert_rounded_once(torch_npu.npu_mm_reduce_scatter_base(*own), summed, torch.half)
    out, gathered = torch_npu.npu_all_gather_base_mm(*own)
    assert gathered.cpu().equal(xs.flatten(0, 1))
    assert_rounded_once(out, xs.flatten(0, 1).double() @ weights[rank].double(), torch.half)
