"""PyTorch's own OpInfo samples, on npu against the CPU."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map

from tests.conformance.agreement import assert_agreement, tensors_in
from tests.conformance.cases import pairs

# Their values are whatever the memory held.
UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}


def detached(tree):
    return tree_map(lambda x: x.detach() if isinstance(x, torch.Tensor) else x, tree)


def with_out(op):
    """The call with empty `out` tensors, which the operator must resize and hand back."""

    def call(first, args, kwargs):
        models = op(first, *args, **kwargs)
        torch.manual_seed(0)
        out = [torch.empty(0, dtype=x.dtype, device=x.device) for x in tensors_in(models)]
        result = op(first, *args, **kwargs, out=out[0] if torch.is_tensor(models) else tuple(out))
        return out, [x is y for x, y in zip(tensors_in(result), out, strict=False)]

    return call


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("op", "dtype"), pairs((op.full_name, op) for op in op_db))
def test_operator(op, dtype):
    is_cuda_s = dtype not in op.supported_dtypes("cpu")
    backward_dtypes = op.supported_backward_dtypes("cuda" if is_cuda_s else "cpu")
    differentiable = op.supports_autograd and dtype in backward_dtypes
    compared = False
    for sample in op.sample_inputs("npu", dtype, requires_grad=differentiable):
        arguments = sample.input, sample.args, sample.kwargs
        # The attention kernel draws its own dropout, which tests/test_attention.py checks.
        draws = "scaled_dot_product" in op.name and sample.kwargs.get("dropout_p")
        values = op.name not in UNINITIALISED and not draws
        options = {"values": values, "is_cuda_s": is_cuda_s}
        if not assert_agreement(lambda x, a, k: op(x, *a, **k), arguments, dtype, **options):
            continue
        compared = True
        arguments = detached(arguments)
        if op.supports_out:
            assert_agreement(with_out(op), arguments, dtype, **options)
        if op.inplace_variant and not sample.broadcasts_input:
            assert_agreement(
                lambda x, a, k: op.inplace_variant(x, *a, **k),
                arguments,
                dtype,
                is_cuda_s=is_cuda_s,
            )
    if not compared:
        pytest.skip("the CPU runs none of the samples")
