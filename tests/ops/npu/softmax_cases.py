"""Softmaxes with masks and biases, and the filter for sampling."""

import math

import torch

from tests.ops.npu.table import Operator, floats, int32


def softmax(x):
    weights = (x - x.detach().logsumexp(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def hidden(x, mask, fixed_triu_mask):
    if fixed_triu_mask:
        return torch.arange(x.size(-1)) > torch.arange(x.size(-2))[:, None]
    return mask


def masked_softmax(x, mask, scale=1, fixed_triu_mask=False):
    return softmax(torch.where(hidden(x, mask, fixed_triu_mask), -10000, x * scale))


def masked_samples(dtype):
    def sample(shape, mask_shape, scale, fixed_triu_mask=False):
        mask = torch.rand(mask_shape) < 0.4
        mask[..., :1, :] = True
        x = floats(*shape, dtype=dtype)
        return {"x": x, "mask": mask, "scale": scale, "fixed_triu_mask": fixed_triu_mask}

    yield sample((2, 3, 5, 19), (2, 1, 5, 19), 0.7)
    yield sample((2, 3, 5, 7), (2, 3, 5, 7), -2, fixed_triu_mask=True)
    yield sample((3, 4, 33), (4, 33), 1)
    yield sample((0, 2, 3, 4), (3, 4), 1)


def through_softmax(y, grad):
    return y * (grad - (grad * y).sum(-1, keepdim=True))


def masked_backward(y_grad, y, mask, scale, fixed_triu_mask):
    return through_softmax(y, y_grad) * scale * ~hidden(y, mask, fixed_triu_mask)


def masked_backward_samples(dtype):
    for sample in masked_samples(dtype):
        y = sample.pop("x").softmax(-1)
        yield sample | {"y": y, "y_grad": torch.randn_like(y)}


BAD_MASKS = [
    ({"mask": torch.ones(3, 19, dtype=torch.bool)}, "mask must broadcast"),
    ({"mask": lambda s: s["mask"].float()}, "mask must have dtype"),
]


def biased_softmax(x, atten_mask, relative_pos_bias, scale_value=1.0):
    scores = x.flatten(0, -4) * scale_value + relative_pos_bias.flatten(0, -3)
    if atten_mask is not None:
        masks = atten_mask.flatten(0, -3)
        scores = scores + masks[torch.arange(len(scores)) % len(masks), None]
    return softmax(scores).view_as(x)


def biased_samples(dtype):
    for x, mask, bias in [
        ((3, 2, 4), (2,), (4,)),
        ((6, 4), (2, 1), (1, 4)),
        ((3, 2, 4), (1, 2, 1), (1, 1, 4)),
        ((3, 2), None, (2,)),
        ((0, 4), (2,), (4,)),
    ]:
        yield {
            "x": floats(*x, 5, 19, dtype=dtype),
            "atten_mask": mask and floats(*mask, 5, 19, dtype=dtype),
            "relative_pos_bias": floats(*bias, 5, 19, dtype=dtype),
            "scale_value": 0.6,
        }


def in_place_samples(dtype):
    for shape in [(2, 5, 37), (2, 1, 3, 4), (0, 3, 4)]:
        yield {"self": floats(*shape, dtype=dtype)}


def in_place_backward_samples(dtype):
    for sample in in_place_samples(dtype):
        *batch, queries, keys = sample["self"].shape
        yield {
            "self": sample["self"].softmax(-1),
            "grad_output": floats(*batch, queries, 7, dtype=dtype),
            "values": floats(*batch, keys, 7, dtype=dtype),
        }


def top_k_top_p(logits, p=None, k=None):
    result = torch.full_like(logits, -math.inf)
    for row, values in enumerate(logits):
        # Of equal logits the last is taken first.
        ranked = sorted(range(len(values)), key=lambda i: (values[i].item(), i), reverse=True)
        if k is not None:
            ranked = [i for i in ranked if values[i] >= values[ranked[k[row] - 1]]]
        if p is not None:
            reached = softmax(values[ranked]).cumsum(0)
            ranked = ranked[: int((reached < p[row]).sum()) + 1]
        result[row, ranked] = values[ranked]
    return result


def filter_samples(dtype):
    logits = floats(4, 37, dtype=dtype)
    p, k = torch.tensor([0.6, 0, 1, 0.93]).to(dtype), int32([9, 37, 20, 1])
    yield {"logits": logits, "p": p, "k": k}
    yield {"logits": logits, "p": p}
    yield {"logits": logits.round(), "k": k}
    yield {"logits": logits.round(), "p": p, "k": k.long()}
    yield {"logits": logits}
    yield {"logits": logits[:0], "p": p[:0], "k": k[:0]}


OPERATORS = [
    Operator(
        "npu_scaled_masked_softmax", masked_samples, masked_softmax, gradients=["x"], bad=BAD_MASKS
    ),
    Operator(
        "npu_scaled_masked_softmax_backward",
        masked_backward_samples,
        masked_backward,
        bad=BAD_MASKS,
    ),
    Operator(
        "npu_masked_softmax_with_rel_pos_bias",
        biased_samples,
        biased_softmax,
        gradients=["x", "atten_mask", "relative_pos_bias"],
        bad=[
            ({"atten_mask": torch.ones(3, 5, 19)}, "atten_mask has 3 windows"),
            ({"atten_mask": torch.ones(2, 2, 5, 19)}, "atten_mask must have shape"),
            ({"relative_pos_bias": torch.ones(3, 5, 19)}, "relative_pos_bias must have 4 heads"),
        ],
        hints={"inner_precision_mode": 1},
    ),
    Operator(
        "npu_attn_softmax_",
        in_place_samples,
        lambda x: x.copy_(softmax(x)),
        bad=[({"self": int32([1, 2])}, "self must have dtype")],
    ),
    Operator(
        "npu_attn_softmax_backward_",
        in_place_backward_samples,
        lambda x, grad_output, values: x.copy_(through_softmax(x, grad_output @ values.mT)),
        bad=[
            ({"values": torch.ones(2, 36, 7)}, "self must have shape"),
            ({"values": torch.ones(2, 37, 6)}, "grad_output and values must"),
        ],
    ),
    Operator(
        "npu_top_k_top_p",
        filter_samples,
        top_k_top_p,
        bad=[
            ({"k": int32([1, 2, 38, 4])}, "k must be between 1 and 37, but got 38"),
            ({"k": int32([1, 2, 0, 4])}, "k must be between"),
            ({"p": torch.ones(3)}, "p must have shape"),
        ],
    ),
]
