"""From a row of the table to a call on the device."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import torch_npu
from tests.ops.npu.table import Host, all_operators

OPERATORS = all_operators()


def each(rows):
    return pytest.mark.parametrize("op", rows, ids=lambda op: op.name)


def overload_of(op):
    name, _, overload = op.name.partition(".")
    assert getattr(torch_npu, name) is getattr(torch.ops.npu, name)
    return getattr(getattr(torch_npu, name), overload or "default")


def samples_of(op, dtype):
    samples = list(op.samples(dtype))
    assert samples
    return samples


def converted(sample, convert, convert_host, gradients):
    def leaf(value):
        if isinstance(value, Host):
            return convert_host(value.tensor)
        return convert(value) if isinstance(value, torch.Tensor) else value

    arguments = tree_map(leaf, sample)
    for tensor in tensors_in([arguments.get(name) for name in gradients]):
        tensor.requires_grad_()
    return arguments


def on_device(sample, gradients=(), place=lambda tensor: tensor.npu()):
    return converted(sample, place, torch.clone, gradients)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
