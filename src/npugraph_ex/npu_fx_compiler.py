"""The compiler, under the path and name by which vllm-ascend wraps it."""

from softnpu._backend.graph_mode.compiler import FxCompiler as _NpuFxCompiler

__all__ = ["_NpuFxCompiler"]
