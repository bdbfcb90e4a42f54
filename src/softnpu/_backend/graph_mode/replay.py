"""Runs a compiled graph by capturing it once for each set of shapes, and replaying that."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_map_only

from softnpu._backend import npu
from softnpu._backend.graph_mode.options import Options

# Takes a list of inputs, which it may empty, as AOTAutograd's graphs do.
Boxed = Callable[[list[Any]], Sequence[Any]]

_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_KERNEL_WRAPPERS = ("auto_functionalized", "triton_kernel_wrapper")


def _devices(graph: GraphModule) -> set[torch.device]:
    values = tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
    return {value.device for value in values if isinstance(value, Tensor)}


def _operators(graph: GraphModule) -> Iterator[torch._ops.OperatorBase]:
    for node in graph.graph.nodes:
        yield from (
            it for it in (node.target, *node.args[:1]) if isinstance(it, torch._ops.OperatorBase)
        )


def can_capture(graph: GraphModule) -> bool:
    """Whether it has work for the device, and no functional collective, which is asynchronous."""
    is_collective = (it.name().startswith("_c10d_functional") for it in _operators(graph))
    return any(it.type == "npu" for it in _devices(graph)) and not any(is_collective)


def is_safe_to_capture(graph: GraphModule) -> bool:
    """Inductor's stricter rule: one device, and no step that is known to involve the host."""

    def involves_host(op: torch._ops.OperatorBase) -> bool:
        if not isinstance(op, torch._ops.OpOverload):
            return not op.name().startswith(_KERNEL_WRAPPERS)
        # Indexing has the tag because of masks, whose results have sizes that are caught below.
        waits = _WAITS & set(op.tags) and op is not torch.ops.aten.index.Tensor
        return bool(waits) or any(tag.name == "cudagraph_unsafe" for tag in op.tags)

    def takes_mask(node: Node) -> bool:
        indices = node.args[1] if "aten.index" in str(node.target) else None
        return isinstance(indices, Sequence) and any(
            isinstance(it, Node) and it.meta["val"].dtype in (torch.bool, torch.uint8)
            for it in indices
        )

    return (
        can_capture(graph)
        and len(_devices(graph)) == 1
        and not any(map(involves_host, _operators(graph)))
        and not any(map(takes_mask, graph.graph.nodes))
    )


def written_inputs(graph: GraphModule) -> set[int]:
    """Their positions. A functional graph writes to an input only by a last copy."""
    return {
        position
        for position, node in enumerate(graph.graph.find_nodes(op="placeholder"))
        for user in node.users
        if user.target is torch.ops.aten.copy_.default and user.args[0] is node
    }


def _extent(tensor: Tensor) -> Tensor:
    """The elements from its first to its last, gaps included."""
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.detach().as_strided([last + 1 if tensor.numel() else 0], [1])


def _copy_of(tensor: Tensor) -> Tensor:
    """With the same strides, on which compiled code relies."""
    return _extent(tensor).clone().as_strided(tensor.shape, tensor.stride())


def _form_of(value: Any) -> Hashable:
    """All that a capture fixes, which includes the values of numbers and of the host's tensors."""
    if not isinstance(value, Tensor):
        return value  # type: ignore[no-any-return]
    contents = _extent(value).view(torch.uint8).numpy().tobytes() if value.is_cpu else None
    return value.shape, value.stride(), value.dtype, value.device, contents


@dataclass
class _Capture:
    graph: npu.NPUGraph
    inputs: list[Any]
    copied: list[int]  # the inputs that are the graph's own, and are filled before each replay
    addresses: dict[int, int]  # of the other tensors
    outputs: Sequence[Any]


class Replayed:
    """A boxed function that is called only to be captured."""

    _boxed_call = True

    def __init__(self, function: Boxed, written: set[int], options: Options) -> None:
        self._function, self._written, self._options = function, written, options
        self._captures: dict[Hashable, _Capture] = {}

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        """Replay on the current stream. Inside another capture, the work becomes part of that."""
        key = tuple(map(_form_of, inputs))
        is_full = key not in self._captures and len(self._captures) >= self._options.capture_limit
        if is_full or npu.is_current_stream_capturing():
            return self._function(inputs)
        capture = self._captures.get(key)
        if (
            capture is None
            or self._options.force_recapture
            or any(inputs[at].data_ptr() != address for at, address in capture.addresses.items())
        ):
            capture = self._captures[key] = self._capture(inputs)
        else:
            for position in capture.copied:
                _extent(capture.inputs[position]).copy_(_extent(inputs[position]))
        capture.graph.replay()
        return self._results(capture)

    def _capture(self, given: list[Any]) -> _Capture:
        inputs, copied, addresses = list(given), [], {}
        on_device = {at: it for at, it in enumerate(given) if isinstance(it, Tensor) and it.is_npu}  # type: ignore[attr-defined]
        for position, tensor in on_device.items():
            is_static = isinstance(tensor, torch.nn.Parameter) or hasattr(
                tensor, "_dynamo_static_input_type"
            )
            if is_static or position in self._written or not self._options.clone_input:
                addresses[position] = tensor.data_ptr()
            else:
                # An ordinary tensor, so that it can be filled outside inference mode too.
                with torch.inference_mode(False):
                    inputs[position] = _copy_of(tensor)
                copied.append(position)
        graph = npu.NPUGraph()
        stream = npu.Stream(next((it.device for it in on_device.values()), None))
        with npu.graph(graph, stream=stream, capture_error_mode=self._options.capture_error_mode):
            outputs = self._function(list(inputs))
        return _Capture(graph, inputs, copied, addresses, outputs)

    def _results(self, capture: _Capture) -> Sequence[Any]:
        shared = {capture.inputs[at].untyped_storage()._cdata for at in capture.addresses}

        def result(tensor: Tensor) -> Tensor:
            is_kept = not self._options.clone_output or tensor.untyped_storage()._cdata in shared
            # A new object each time, since autograd attaches its history to it.
            return tensor.detach() if is_kept else _copy_of(tensor)

        return tree_map_only(Tensor, result, capture.outputs)  # type: ignore[no-any-return]
