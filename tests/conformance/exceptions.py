"""The operator and dtype pairs on which npu and the CPU are known to disagree."""

from tests.torch_features import DRAWS_A_CLOSE_ATTENTION_SAMPLE

# (names, dtypes, reason)
EXCEPTIONS = [
    (
        [
            "nn.LinearCrossEntropyLoss",
            "nn.functional.linear_cross_entropy.chunked",
            "nn.functional.linear_cross_entropy.chunked_none",
        ],
        ["float16", "bfloat16"],
        "PyTorch defaults to the 'accurate' precision policy on the CPU alone.",
    ),
    (
        ["logaddexp", "pow"],
        ["complex32"],
        "PyTorch's formula for the gradient overflows in half precision.",
    ),
    (
        ["_segment_reduce.lengths", "_segment_reduce.offsets"],
        ["float16"],
        "A product is rounded once, and its gradient overflows, so no wider dtype can judge it.",
    ),
    (
        ["nn.Transformer"],
        ["float32"],
        "Sums in another order leave one gradient 6e-6 apart, relative.",
    ),
    (
        ["nn.functional.scaled_dot_product_attention"] * DRAWS_A_CLOSE_ATTENTION_SAMPLE,
        ["float32"],
        "Under a saturated softmax, one element of one gradient is 1.13e-5 apart, and 1e-5 passes.",
    ),
]
