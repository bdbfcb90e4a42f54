"""The public names of Huawei's TorchAir, served by softnpu."""

import torch_npu  # noqa: F401
from softnpu._backend.graph_mode.replacements import register_replacement
from softnpu._backend.graph_mode.torchair import (
    CompilerConfig,
    get_compiler,
    get_npu_backend,
    patch_for_hcom,
)

__all__ = [
    "CompilerConfig",
    "get_compiler",
    "get_npu_backend",
    "patch_for_hcom",
    "register_replacement",
]
