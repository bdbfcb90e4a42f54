"""Functions and modules whose forward and backward passes are each one replay."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from softnpu._backend.npu.graphs import NPUGraph, Pool, graph


class _Passes:
    """The two graphs of one callable, and the tensors that they work on."""

    def __init__(
        self,
        function: Callable[..., Any],
        samples: Sequence[Any],
        warmups: int,
        allow_unused: bool,
        pool: Pool | None,
    ) -> None:
        self.arguments: list[Tensor] = pytree.tree_leaves(samples)
        if not all(isinstance(argument, Tensor) for argument in self.arguments):
            raise RuntimeError("sample_args may hold only tensors.")
        self.parameters = _parameters_of(function)
        self._allow_unused = allow_unused
        for _ in range(warmups):
            outputs = pytree.tree_leaves(function(*samples))
            self._differentiate(outputs, _blank_gradients(outputs))
            # Else autograd keeps the parameters' nodes, and warns that their stream differs.
            del outputs

        self.forward, self.backward = NPUGraph(), NPUGraph()
        with graph(self.forward, pool):
            outputs, self.structure = pytree.tree_flatten(function(*samples))
        self.output_grads = _blank_gradients(outputs)
        with graph(self.backward, pool):
            self.input_grads = self._differentiate(outputs, self.output_grads)
        self.outputs = [output.detach() for output in outputs]

    def _differentiate(
        self, outputs: list[Tensor], grads: list[Tensor | None]
    ) -> list[Tensor | None]:
        inputs = [*self.arguments, *self.parameters]
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        roots = [output for output in outputs if output.requires_grad]
        if not (wanted and roots):
            return [None] * len(inputs)
        given = [grad for grad in grads if grad is not None]
        found = iter(torch.autograd.grad(roots, wanted, given, allow_unused=self._allow_unused))
        return [next(found) if tensor.requires_grad else None for tensor in inputs]

    def __call__(self, *arguments: Any) -> Any:
        given = pytree.tree_leaves(arguments)
        shapes = [getattr(argument, "shape", None) for argument in given]
        expected = [sample.shape for sample in self.arguments]
        if shapes != expected:
            raise RuntimeError(f"The graph takes tensors of shapes {expected}, but got {shapes}.")
        outputs = _Replay.apply(self, *given, *self.parameters)  # type: ignore[no-untyped-call]
        return pytree.tree_unflatten(outputs, self.structure)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, passes: _Passes, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.passes = passes
        _fill(passes.arguments, inputs)
        passes.forward.replay()
        outputs = tuple(output.detach() for output in passes.outputs)
        context.mark_non_differentiable(
            *(out for out, grad in zip(outputs, passes.output_grads, strict=True) if grad is None)
        )
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        passes = context.passes
        _fill(passes.output_grads, grads)
        passes.backward.replay()
        # Copies, or a `.grad` could be the graph's own tensor, which the next replay overwrites.
        return None, *(None if grad is None else grad.clone() for grad in passes.input_grads)


def _fill(targets: Sequence[Tensor | None], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=False):
        if target is not None and target.data_ptr() != source.data_ptr():
            target.detach().copy_(source)


def _blank_gradients(outputs: list[Any]) -> list[Tensor | None]:
    if not all(isinstance(output, Tensor) for output in outputs):
        raise RuntimeError("A graphed callable may return only tensors.")
    return [torch.zeros_like(output) if output.requires_grad else None for output in outputs]


def _parameters_of(function: Callable[..., Any]) -> list[Tensor]:
    if not isinstance(function, torch.nn.Module):
        return []
    if function._forward_hooks or function._forward_pre_hooks or function._backward_hooks:
        raise RuntimeError("Register a module's hooks after make_graphed_callables, not before.")
    if any(buffer.requires_grad for buffer in function.buffers()):
        raise RuntimeError("A graphed module's buffers must have requires_grad=False.")
    return list(function.parameters())


def _install(module: torch.nn.Module, passes: _Passes) -> torch.nn.Module:
    eager, captured_mode = module.forward, module.training

    def forward(*arguments: Any) -> Any:
        return (passes if module.training == captured_mode else eager)(*arguments)

    module.forward = forward
    return module


def make_graphed_callables(
    callables: Any,
    sample_args: tuple[Any, ...],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Pool | None = None,
) -> Any:
    """Graph a callable, or a tuple of them. A module is changed in place.

    It replays in the mode, training or evaluation, that it has now, and runs eagerly in the other.
    """
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError("make_graphed_callables needs autocast with cache_enabled=False.")
    if not isinstance(callables, tuple):
        return make_graphed_callables(
            (callables,), (sample_args,), num_warmup_iters, allow_unused_input, pool
        )[0]
    graphed: list[Callable[..., Any]] = []
    for function, samples in zip(callables, sample_args, strict=True):
        passes = _Passes(function, samples, num_warmup_iters, allow_unused_input, pool)
        is_module = isinstance(function, torch.nn.Module)
        graphed.append(_install(function, passes) if is_module else passes)
    return tuple(graphed)
