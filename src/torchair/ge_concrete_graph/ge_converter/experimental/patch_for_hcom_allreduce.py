"""`patch_for_hcom`, under the path by which SGLang imports it."""

from softnpu._backend.graph_mode.torchair import patch_for_hcom

__all__ = ["patch_for_hcom"]
