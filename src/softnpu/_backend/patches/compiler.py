"""Connects torch.compile's default backend to the device."""

import functools
from typing import Any

import torch

from softnpu._backend import compat


def compile_device_graphs_with_our_settings() -> None:
    """Inductor has one table of decompositions and one configuration for all devices."""
    backend = torch._TorchCompileInductorWrapper
    original = backend.__call__

    @functools.wraps(original)
    def call(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        import softnpu._backend.patches.lowerings  # noqa: F401
        from softnpu._backend.inductor import graphs

        if not graphs.touches_device(graph):
            return original(self, graph, inputs, **options)  # type: ignore[no-untyped-call]
        settings = self.config | (options.get("config_patches") or {})
        return graphs.compile_graph(graph, inputs, settings, **compat.compile_region(self))

    backend.__call__ = call  # type: ignore[assignment, method-assign]
