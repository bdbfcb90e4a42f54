"""Operators that communicate, in a group of one. tests/distributed/ has them on four ranks."""

import functools
import os
from unittest import mock

import torch
import torch.distributed as dist

from softnpu._backend.hccl import ProcessGroupHCCL
from tests.ops.npu.quant_formulas import per_token
from tests.ops.npu.table import Operator, Typed, floats, int32

EXPERTS, TOKENS, K, WIDTH = 4, 5, 2, 12


@functools.cache
def lone_group():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        group = ProcessGroupHCCL(dist.HashStore(), 0, 1)
    group._set_hccl_comm_name("alone")
    return group


def group_name():
    return lone_group().get_hccl_comm_name(0)


def choices(expert_ids, x_active_mask=None, **_):
    """The expert, token and place of each choice that counts, in order."""
    mask = torch.ones(TOKENS, dtype=torch.bool) if x_active_mask is None else x_active_mask
    active = mask.view(TOKENS, -1).expand(-1, K).nonzero().tolist()
    return sorted((int(expert_ids[token, place]), token, place) for token, place in active)


def dispatch(x, quant_mode=0, expert_token_nums_type=1, **options):
    room = options.get("global_bs", TOKENS) * K
    rows, weights, counts = x.new_zeros(room, WIDTH), x.new_zeros(room), torch.zeros(EXPERTS).long()
    for row, (expert, token, place) in enumerate(
        it for it in choices(**options) if it[0] < EXPERTS
    ):
        rows[row] = x[token] * (options["scales"][expert] if "scales" in options else 1)
        weights[row] = options["expert_scales"][token, place]
        counts[expert] += 1
    rows, scales = per_token(rows) if quant_mode else (rows, Typed(weights * 0, torch.float32))
    totals = counts if expert_token_nums_type else counts.cumsum(0)
    return rows, scales, None, totals, int32(counts.cumsum(0)), None, Typed(weights, torch.float32)


def combine(expand_x, expert_scales, shared_expert_x=0, **options):
    out = expand_x.new_zeros(TOKENS, WIDTH)
    for row, (expert, token, place) in enumerate(choices(**options)):
        if expert < EXPERTS:
            result = expand_x[row]
        else:
            x = options["ori_x"][token]
            constant = (
                options["const_expert_alpha_1"] * x
                + options["const_expert_alpha_2"] * options["const_expert_v"]
            )
            result = [0, x, constant[0]][expert - EXPERTS]
        out[token] += expert_scales[token, place] * result
    return out + shared_expert_x


def routing(experts=EXPERTS, **options):
    return options | {
        "expert_ids": int32(torch.rand(TOKENS, experts).argsort()[:, :K]),
        "expert_scales": torch.rand(TOKENS, K),
        "group_ep": group_name(),
        "ep_world_size": 1,
        "ep_rank_id": 0,
        "moe_expert_num": EXPERTS,
    }


def special_experts():
    counts = {f"{kind}_expert_num": 1 for kind in ("zero", "copy", "const")}
    sample = routing(EXPERTS + 3, x_active_mask=torch.rand(TOKENS, K) < 0.8, **counts)
    sample["expert_ids"][:2], sample["x_active_mask"][:2] = int32([[4, 5], [6, 0]]), True
    return sample


def dispatch_samples(dtype):
    x = floats(TOKENS, WIDTH, dtype=dtype)
    yield routing(x=x)
    yield routing(
        x=x, x_active_mask=torch.arange(TOKENS) < 3, expert_token_nums_type=0, global_bs=7
    )
    yield routing(x=x, quant_mode=2, scales=torch.rand(EXPERTS, WIDTH))


def dispatch_samples_v2(dtype):
    return [*dispatch_samples(dtype), special_experts() | {"x": floats(TOKENS, WIDTH, dtype=dtype)}]


def returning(sample, dtype, assist):
    ends = [sum(it[0] <= expert for it in choices(**sample)) for expert in range(EXPERTS)]
    return sample | {
        "expand_x": floats(TOKENS * K, WIDTH, dtype=dtype),
        "ep_send_counts": int32(ends),
        assist: int32([0]),
    }


def combine_samples(dtype, assist="expand_idx"):
    yield returning(routing(), dtype, assist)
    shared = floats(TOKENS, WIDTH, dtype=dtype)
    yield returning(
        routing(x_active_mask=torch.arange(TOKENS) < 3, shared_expert_x=shared), dtype, assist
    )


def combine_samples_v2(dtype):
    yield from combine_samples(dtype, "assist_info_for_combine")
    constants = {
        f"const_expert_{it}": floats(1, WIDTH, dtype=dtype) for it in ("alpha_1", "alpha_2", "v")
    }
    sample = special_experts() | constants | {"ori_x": floats(TOKENS, WIDTH, dtype=dtype)}
    yield returning(sample, dtype, "assist_info_for_combine")


def product(x, x2, bias=0, x1_scale=1, x2_scale=1, **_):
    exact = (x.double() @ x2.double() + bias) * x1_scale * x2_scale
    return Typed(exact, torch.bfloat16) if x.dtype == torch.int8 else exact


def product_samples(dtype):
    sample = {
        "self": floats(6, 19, dtype=dtype),
        "x2": floats(19, 7, dtype=dtype),
        "hcom": group_name(),
        "world_size": 1,
    }
    yield sample | {"bias": floats(7, dtype=dtype)}
    integers = {name: (sample[name] * 30).to(torch.int8) for name in ("self", "x2")}
    yield sample | integers | {"x1_scale": torch.rand(6, 1), "x2_scale": torch.rand(1, 7)}


EXPERT_CHECKS = {
    "bad": [
        ({"group_ep": "another"}, "no hccl group is named 'another'"),
        ({"ep_world_size": 2}, "ep_world_size must be between 1 and 1"),
        ({"expert_ids": lambda s: s["expert_ids"] + 3}, "expert_ids must be between"),
    ],
    "refused": {"shared_expert_rank_num": 1, "expert_shard_type": 1},
}
PRODUCT_CHECKS = {
    "bad": [({"hcom": ""}, "no hccl group"), ({"world_size": 2}, "world_size must be between")],
    "hints": {"comm_mode": "aiv", "comm_turn": 1},
}
HINTS = {"comm_alg": "fullmesh"}
OPERATORS = [
    Operator("npu_moe_distribute_dispatch", dispatch_samples, dispatch, **EXPERT_CHECKS),
    Operator(
        "npu_moe_distribute_dispatch_v2",
        dispatch_samples_v2,
        dispatch,
        hints=HINTS,
        **EXPERT_CHECKS,
    ),
    Operator("npu_moe_distribute_combine", combine_samples, combine, **EXPERT_CHECKS),
    Operator(
        "npu_moe_distribute_combine_v2", combine_samples_v2, combine, hints=HINTS, **EXPERT_CHECKS
    ),
    Operator("npu_mm_reduce_scatter_base", product_samples, product, **PRODUCT_CHECKS),
    Operator(
        "npu_all_gather_base_mm",
        product_samples,
        lambda x, **it: (product(x, **it), x),
        **PRODUCT_CHECKS,
    ),
]
