"""The settings for a graph that touches the device. Other graphs are compiled as ever."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch.utils._pytree import tree_leaves

from softnpu._backend import compat
from softnpu._backend.inductor import decompositions
from softnpu._version import __version__

SETTINGS: dict[str, Any] = {
    # Inductor skips these for its C++ loops, but tells those by the device's name.
    "loop_ordering_after_fusion": False,
    "loop_reindexing_after_fusion": False,
    "loop_index_inversion_in_fusion": False,
    # Likewise a concatenation by masked loads, which does not vectorise.
    "max_complex_pointwise_cat_inputs": 0,
    "max_pointwise_cat_inputs": 0,
    # There are no launches for mode="reduce-overhead" to save.
    "triton.cudagraphs": False,
}


def _nodes_of(graph: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes


def touches_device(graph: torch.fx.GraphModule) -> bool:
    """Whether any value in `graph` or its subgraphs is an npu tensor."""
    return any(
        isinstance(value, Tensor) and value.device.type == "npu"
        for node in _nodes_of(graph)
        for value in tree_leaves(node.meta.get("example_value"))
    )


def _has_flex_attention(graph: torch.fx.GraphModule) -> bool:
    return any(node.target is flex_attention for node in _nodes_of(graph))


def compile_graph(
    graph: torch.fx.GraphModule, inputs: Any, options: dict[str, Any], **region: Any
) -> Any:
    """Run Inductor with the user's `options`, and with `SETTINGS` over them."""
    if _has_flex_attention(graph):
        return graph.forward  # Inductor has only Triton's kernels for it on other devices
    # An older Inductor lacks some of the optimizations, and so their switches.
    settings = {name: value for name, value in SETTINGS.items() if hasattr(config, name)}
    # Inductor's cache must not outlive a release.
    key = compat.INDUCTOR_CACHE_KEY_SETTING
    settings[key] = getattr(config, key) | {"softnpu": __version__}
    with config.patch(options):
        table = decompositions.table()
    return compile_fx(
        graph,
        inputs,
        config_patches=options | settings,
        decompositions=table,
        **region,
    )
