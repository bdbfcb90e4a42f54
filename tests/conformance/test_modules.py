"""PyTorch's own ModuleInfo samples, on npu against the CPU."""

import pytest
import torch
from torch.testing._internal.common_modules import module_db

from tests.conformance.agreement import assert_agreement
from tests.conformance.cases import pairs


def build(info, sample):
    return info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("info", "dtype"), pairs((info.name, info) for info in module_db))
def test_module(info, dtype):
    compared = False
    for training in (True, False):
        for sample in info.module_inputs_func(
            info, "npu", dtype, requires_grad=True, training=training
        ):
            module = build(info, sample).to("npu", dtype).train(training)
            arguments = sample.forward_input.args, sample.forward_input.kwargs
            if info.is_lazy:
                module(*arguments[0], **arguments[1])

            def call(state, args, kwargs, module=module):
                return torch.func.functional_call(module, state, args, kwargs)

            state = dict(module.named_parameters()) | dict(module.named_buffers())
            compared |= assert_agreement(call, (state, *arguments), dtype)
    if not compared:
        pytest.skip("the CPU runs none of the samples")
