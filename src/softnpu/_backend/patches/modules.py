"""Where torch.nn would refuse what the chip accepts."""

import functools

import torch
from torch import Tensor


def accept_half_input_in_recurrent_layers() -> None:
    """An RNN with float32 weights takes float16 and bfloat16 input on the device."""
    original = torch.nn.RNNBase.check_input

    # TorchScript follows `wraps` and compiles the original.
    @functools.wraps(original)
    def check_input(self: torch.nn.RNNBase, input: Tensor, batch_sizes: Tensor | None) -> None:
        weight = self._flat_weights[0]
        if (
            input.dtype in (torch.float16, torch.bfloat16)
            and input.device.type == "npu"
            and weight is not None
            and weight.dtype == torch.float32
        ):
            input = torch.empty_like(input, dtype=weight.dtype, device="meta")
        original(self, input, batch_sizes)

    torch.nn.RNNBase.check_input = check_input  # type: ignore[method-assign]


def let_lazy_modules_move_to_the_device() -> None:
    """A lazy module's parameters allow only listed methods before its first call."""
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(Tensor.npu)  # type: ignore[attr-defined]
