import torch

from tests.ops.npu.table import Operator, Typed, floats, int32


def ranked(scores):
    return scores.argsort(dim=-1, descending=True, stable=True)


def top_k_softmax_v2(x, k, finished=None, renorm=0, output_softmax=False):
    experts, softmax = ranked(x)[..., :k], x.softmax(-1)
    weights = softmax.gather(-1, experts)
    if renorm:
        weights = weights / weights.sum(-1, keepdim=True)
    if finished is not None:
        experts = torch.where(finished[..., None], x.size(-1), experts)
    extra = softmax if output_softmax and not renorm else x.new_zeros(0)
    return weights, int32(experts), Typed(extra, torch.float32)


def top_k_softmax(x, k, finished=None):
    rows = x.shape[:-1].numel()
    numbers = torch.arange(rows).view(*x.shape[:-1], 1) + rows * torch.arange(k)
    return *top_k_softmax_v2(x, k, finished)[:2], int32(numbers)


def softmax_samples(dtype):
    yield {"x": floats(7, 19, dtype=dtype), "k": 3, "finished": torch.arange(7) % 3 == 0}
    yield {"x": floats(2, 5, 40, dtype=dtype).round(), "k": 9}
    yield {"x": floats(0, 4, dtype=dtype), "k": 4}


def softmax_v2_samples(dtype):
    for options in ({"output_softmax": True}, {"renorm": 1, "output_softmax": True}, {}):
        yield from (sample | options for sample in softmax_samples(dtype))


def weights_of(scores, experts, renorm=0, norm_type=0, routed_scaling_factor=1.0, eps=1e-20, **_):
    weights = scores.gather(1, experts.long())
    if renorm or norm_type:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    return weights * routed_scaling_factor


def scores_of(x, norm_type=0, **_):
    return x.sigmoid() if norm_type else x.softmax(1)


def top_k(x, k, bias=0, k_group=1, group_count=1, group_select_mode=0, **options):
    scores = scores_of(x, **options)
    if "tid2eid" in options:
        experts = options["tid2eid"][options["input_ids"]]
    else:
        groups = (scores + bias).unflatten(1, (group_count, -1))
        merits = groups.topk(1 + group_select_mode).values.sum(2)
        allowed = ranked(merits).argsort(1) < k_group
        experts = ranked(torch.where(allowed[..., None], groups, -torch.inf).flatten(1))[:, :k]
    return weights_of(scores, experts, **options), int32(experts), Typed(scores, torch.float32)


def top_k_samples(dtype):
    def sample(rows=7, **options):
        return {"x": floats(rows, 20, dtype=dtype), "k": 3, **options}

    groups = {"bias": floats(20, dtype=dtype), "group_count": 4, "k_group": 2}
    yield sample(**groups, group_select_mode=1, norm_type=1, routed_scaling_factor=2.5, eps=0.1)
    yield sample(input_ids=torch.randint(5, (7,)), tid2eid=int32(torch.randint(20, (5, 3))))
    yield sample(**groups, renorm=1)
    yield sample()
    yield sample(0, **groups)


def top_k_backward(x_norm, grad_y, expertIdx, **options):
    logits = x_norm.logit() if options.get("norm_type") else x_norm.log()
    _, backward = torch.func.vjp(
        lambda x: weights_of(scores_of(x, **options), expertIdx, **options), logits
    )
    return backward(grad_y)


def top_k_backward_samples(dtype):
    for options in ({"norm_type": 1, "routed_scaling_factor": 2.5, "eps": 0.1}, {"renorm": 1}, {}):
        scores = scores_of(torch.randn(7, 20), **options)
        experts, grad = int32(ranked(scores)[:, :3]), floats(7, 3, dtype=dtype)
        yield {"x_norm": scores, "grad_y": grad, "expertIdx": experts, **options}


BAD_SOFTMAX = [
    ({"k": 20}, "k must be between 0 and 19"),
    ({"finished": torch.ones(6, dtype=torch.bool)}, "finished must have shape"),
]
TABLE = {"input_ids": int32(range(7)), "tid2eid": int32([[0, 1, 2]] * 7)}

OPERATORS = [
    Operator("npu_moe_gating_top_k_softmax", softmax_samples, top_k_softmax, bad=BAD_SOFTMAX),
    Operator(
        "npu_moe_gating_top_k_softmax_v2",
        softmax_v2_samples,
        top_k_softmax_v2,
        bad=[*BAD_SOFTMAX, ({"renorm": 2}, "renorm must be between 0 and 1")],
    ),
    Operator(
        "npu_moe_gating_top_k",
        top_k_samples,
        top_k,
        gradients=["x"],
        bad=[
            ({"k": 11}, "k must be between 0 and 10"),
            ({"group_count": 3}, "group_count must divide"),
            ({"k_group": 5}, "k_group must be between 1 and 4"),
            ({"input_ids": TABLE["input_ids"]}, "tid2eid is required"),
            (TABLE | {"input_ids": int32(range(1, 8))}, "input_ids must be between 0 and 6"),
            (TABLE | {"tid2eid": TABLE["tid2eid"] + 18}, "tid2eid must be between 0 and 19"),
        ],
        hints={"out_flag": True},
    ),
    Operator(
        "npu_moe_gating_top_k_backward",
        top_k_backward_samples,
        top_k_backward,
        bad=[({"expertIdx": lambda s: s["expertIdx"] + 20}, "expertIdx must be between 0 and 19")],
    ),
]
