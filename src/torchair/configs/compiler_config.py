"""The configuration, under the path by which clients import it."""

from softnpu._backend.graph_mode.torchair import CompilerConfig

__all__ = ["CompilerConfig"]
