"""What torch.compile infers of each operator's results, against what the device gives."""

import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from softnpu._backend.inductor.decompositions import KEPT
from tests.conformance.agreement import copied, outcome, tensors_in
from tests.conformance.cases import pairs

SAMPLES = 8  # of each operator, spread over all that it has
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def describe(tensor):
    if tensor.layout != torch.strided:
        return tensor.shape, tensor.dtype
    strides = [
        stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1
    ]
    return tensor.shape, tensor.dtype, strides if tensor.numel() else None


class Disagreements(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        try:
            with FakeTensorMode() as mode:
                fake_args, fake_kwargs = tree_map_only(
                    torch.Tensor, mode.from_tensor, (args, kwargs or {})
                )
                inferred = list(map(describe, tensors_in(op(*fake_args, **fake_kwargs))))
        except Exception:  # it depends on the data, or has no inference
            inferred = None
        results = op(*args, **kwargs or {})
        actual = list(map(describe, tensors_in(results)))
        if inferred not in (None, actual):
            self.found[op] = f"{op}: inferred {inferred}, but got {actual}"
        return results


def disagreements(op, arguments, device):
    arguments = copied(arguments, device)
    with Disagreements() as mode:
        outcome(lambda x, a, k: op(x, *a, **k), arguments)
    return mode.found


def rearranged(tensor):
    """The same values in another order of memory."""
    if tensor.layout != torch.strided or tensor.dim() < 2:
        return tensor
    values = tensor.detach()
    if tensor.dim() in CHANNELS_LAST:
        values = values.contiguous(memory_format=CHANNELS_LAST[tensor.dim()])
    else:
        values = values.mT.contiguous().mT
    return values.requires_grad_(tensor.requires_grad)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("op", "dtype"), pairs(((op.full_name, op) for op in op_db), [torch.float32, torch.bfloat16])
)
def test_shapes_and_strides(op, dtype):
    """Where PyTorch's inference is wrong for the CPU too, the fault is not the device's.

    Unless Inductor calls that operator only on the device, and breaks it up on the CPU.
    """
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = list(op.sample_inputs("npu", dtype, requires_grad=differentiable))
    compared = False
    for sample, arrange in itertools.product(
        samples[:: len(samples) // SAMPLES + 1], [lambda x: x, rearranged]
    ):
        arguments = tree_map_only(torch.Tensor, arrange, (sample.input, sample.args, sample.kwargs))
        try:
            outcome(lambda x, a, k: op(x, *a, **k), copied(arguments, "cpu"))
        except Exception:
            continue
        compared = True
        if found := disagreements(op, arguments, "npu"):
            ours = found.keys() - (disagreements(op, arguments, "cpu").keys() - set(KEPT))
            assert not [found[it] for it in ours]
    if not compared:
        pytest.skip("the CPU runs none of the samples")
