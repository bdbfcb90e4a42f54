"""Patterns of operators that programs ask to have replaced in every traced graph."""

from collections.abc import Callable, Iterable
from typing import Any

from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import pattern_matcher
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

_patterns = pattern_matcher.PatternMatcherPass()


def _trace(fn: Callable[..., Any], *arguments: Any, **options: Any) -> GraphModule:
    """Inductor's tracer would decompose a pattern's operators, which stay whole in our graphs."""
    with enable_python_dispatcher():
        graph = make_fx(fn)(*arguments[0])
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def register_replacement(
    search_fn: Callable[..., Any],
    replace_fn: Callable[..., Any],
    example_inputs: Iterable[Any],
    trace_fn: Callable[..., GraphModule] = pattern_matcher.fwd_only,
    extra_check: Callable[[pattern_matcher.Match], bool] = lambda match: True,
    search_fn_pattern: pattern_matcher.PatternExpr | None = None,
    scalar_workaround: dict[str, float | int] | None = None,
    skip_duplicates: bool = False,
) -> None:
    """Replace what `search_fn` computes by `replace_fn`. The arguments are those of Inductor's."""
    pattern_matcher.register_replacement(
        search_fn,
        replace_fn,
        list(example_inputs),
        _trace if trace_fn is pattern_matcher.fwd_only else trace_fn,
        _patterns,
        extra_check=extra_check,
        scalar_workaround=scalar_workaround,
        search_fn_pattern=search_fn_pattern,
        skip_duplicates=skip_duplicates,
    )


def apply_replacements(graph: GraphModule) -> None:
    """In place."""
    if _patterns.apply(graph):
        pattern_matcher.stable_topological_sort(graph.graph)
        graph.graph.eliminate_dead_code()
