"""The public names of Huawei's backend npugraph_ex, served by softnpu."""

import torch_npu  # noqa: F401
from softnpu._backend.graph_mode.npugraph_ex import compile_fx, get_npu_backend
from softnpu._backend.graph_mode.options import Options as CompilerConfig
from softnpu._backend.graph_mode.replacements import register_replacement

__all__ = ["CompilerConfig", "compile_fx", "get_npu_backend", "register_replacement"]
