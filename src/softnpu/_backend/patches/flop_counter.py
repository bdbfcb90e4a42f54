"""Has FlopCounterMode count the device's attention as it does CUDA's. Loaded right after it."""

import torch
from torch.utils.flop_counter import flop_registry

_aten = torch.ops.aten

flop_registry[_aten._scaled_dot_product_fused_attention_overrideable] = flop_registry[
    _aten._scaled_dot_product_flash_attention
]
flop_registry[_aten._scaled_dot_product_fused_attention_overrideable_backward] = flop_registry[
    _aten._scaled_dot_product_flash_attention_backward
]
