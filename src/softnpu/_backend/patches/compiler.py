"""Connects torch.compile's default backend to the device."""

import functools
from typing import Any

import torch


def compile_device_graphs_with_our_settings() -> None:
    """Inductor has one table of decompositions and one configuration for all devices."""
    backend = torch._TorchCompileInductorWrapper
    original = backend.__call__

    @functools.wraps(original)
    def call(self: Any, graph: Any, inputs: Any, *, config_patches: Any = None) -> Any:
        import softnpu._backend.patches.lowerings  # noqa: F401
        from softnpu._backend.inductor import graphs

        if not graphs.touches_device(graph):
            return original(self, graph, inputs, config_patches=config_patches)  # type: ignore[no-untyped-call]
        return graphs.compile_graph(graph, inputs, self.config | (config_patches or {}), self.name)

    backend.__call__ = call  # type: ignore[method-assign]
