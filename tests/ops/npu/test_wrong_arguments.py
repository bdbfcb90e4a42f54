"""Wrong values for every argument in a schema, so that a new operator is tried without more code.

Most useful under `make sanitize`. A call may succeed, since some wrong values are harmless.
"""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.ops.npu.calls import OPERATORS, each, on_device, overload_of, samples_of, tensors_in

ERRORS = (RuntimeError, IndexError, ValueError, TypeError)
INTEGERS = [-7, 0, 1 << 62]
REALS = [-1.0, 0.0, math.nan, math.inf]


def damaged(tensor):
    """Tensors that differ from `tensor` in one of the ways that break careless kernels."""
    yield tensor[None]
    yield tensor.new_zeros(())
    yield tensor.to(torch.int16)
    yield tensor.double()
    yield tensor.cpu() if tensor.is_npu else tensor.npu()
    for dim in range(tensor.dim()):
        yield tensor.narrow(dim, 0, 0)
        yield tensor.narrow(dim, 0, tensor.size(dim) // 2)
    if tensor.dtype in (torch.int32, torch.int64):
        yield torch.full_like(tensor, -7)
        yield torch.full_like(tensor, torch.iinfo(tensor.dtype).max)


def wrong_values(kind, value):
    """For an argument of that type, which a right call gives as `value` or leaves out."""
    if isinstance(kind, torch.OptionalType):
        return [None, *wrong_values(kind.getElementType(), value)]
    if isinstance(kind, torch.ListType):
        first, *rest = value or [None]
        others = wrong_values(kind.getElementType(), first)
        return [[], rest, list(value or []) * 2, *([wrong, *rest] for wrong in others)]
    if isinstance(kind, torch.TensorType):
        strangers = [torch.ones(3).npu(), torch.ones(2, 3, dtype=torch.int32).npu()]
        return strangers if value is None else list(damaged(value))
    if isinstance(kind, torch.IntType | torch.SymIntType):
        return [*INTEGERS, value + 1 if type(value) is int else 1]
    if isinstance(kind, torch.FloatType | torch.NumberType):
        return REALS
    if isinstance(kind, torch.BoolType):
        return [not value]
    return ["", "wrong"] if isinstance(kind, torch.StringType) else []


def copies(arguments):
    return tree_map_only(torch.Tensor, torch.clone, arguments)


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def first_calls(op):
    return [on_device(sample) for sample in samples_of(op, op.dtypes[0])[:4]]


@each(OPERATORS)
def test_no_wrong_value_crashes(op):
    for arguments in first_calls(op):
        for declared in overload_of(op)._schema.arguments:
            for wrong in wrong_values(declared.type, copies(arguments.get(declared.name))):
                try:
                    overload_of(op)(**copies(arguments) | {declared.name: wrong})
                except ERRORS as error:
                    assert "INTERNAL ASSERT" not in str(error), (declared.name, wrong)
                    assert "::" in str(error), (declared.name, wrong)


@each(OPERATORS)
def test_none_for_a_required_tensor_is_named(op):
    arguments = first_calls(op)[0]
    for declared in overload_of(op)._schema.arguments:
        if isinstance(declared.type, torch.TensorType):
            with pytest.raises(RuntimeError, match=f"{declared.name} is required"):
                overload_of(op)(**arguments | {declared.name: None})
        elif str(declared.type).endswith(("List[Tensor]", "List[Tensor]]")):
            with pytest.raises(RuntimeError, match=declared.name):
                overload_of(op)(**arguments | {declared.name: [None]})


@each(OPERATORS)
def test_a_tensor_that_no_kernel_can_read_is_refused(op):
    arguments = first_calls(op)[0]
    for name, value in arguments.items():
        if not any(tensor.is_npu and tensor.numel() for tensor in tensors_in(value)):
            continue
        with pytest.raises(RuntimeError, match="freed"):
            overload_of(op)(**arguments | {name: tree_map_only(torch.Tensor, freed, value)})
        with pytest.raises(RuntimeError):
            overload_of(op)(
                **arguments | {name: tree_map_only(torch.Tensor, torch.Tensor.to_sparse, value)}
            )


class Calls(TorchDispatchMode):
    """Keeps the first call of each operator that reads its tensors."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and not re.search("view|_like|empty|new_", op.name()):
            names = (it.name for it in op._schema.arguments)
            self.seen.setdefault(op, copies(dict(zip(names, args, strict=False)) | (kwargs or {})))
        return op(*args, **kwargs or {})


# Between them, these reach each family of ATen's operators that has a kernel of ours.
PROGRAMS = {
    "arithmetic": lambda x: torch.addcmul(x + x, x * 2, x[0]).lerp(x, 0.5).div(x).sqrt(),
    "activations": lambda x: F.leaky_relu(F.hardsigmoid(F.silu(F.gelu(x.relu())))),
    "lists": lambda x: x + torch._foreach_add([x.detach()], [x.detach()])[0],
    "products": lambda x: torch.baddbmm(x[0], x[0], x[0]) @ torch.addmm(x[0, 0], x[0, 0], x[0, 0]),
    "norms": lambda x: F.rms_norm(F.layer_norm(x, [8], x[0, 0, 0], x[0, 0, 1]), [8], x[0, 0, 2]),
    "softmax": lambda x: x.softmax(-1).log_softmax(-1),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "upsampling": lambda x: F.interpolate(x[0], 11, mode="linear"),
    "copies": lambda x: x.half().mT.contiguous().cpu(),
    "the bridge": lambda x: x.cumsum(1).sin().flip(0),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_aten_s_operators_refuse_freed_storage(name):
    with Calls() as calls:
        PROGRAMS[name](torch.rand(2, 3, 8, 8).npu().requires_grad_()).sum().backward()
    for op, arguments in calls.seen.items():
        arguments = tree_map_only(torch.Tensor, lambda x: freed(x) if x.is_npu else x, arguments)
        if any(tensor.is_npu for tensor in tensors_in(arguments)):
            with pytest.raises(RuntimeError, match="freed"):
                op(**arguments)
