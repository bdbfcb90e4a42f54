"""The options of the backend npugraph_ex, in which those of the others are expressed too."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

GraphPass = Callable[..., object]  # takes the graph, its example inputs and the configuration


@dataclass(slots=True)
class Options:
    """How a traced graph is rewritten and run. docs/compile.md describes each option."""

    mode: str = "npugraph_ex"
    force_eager: bool = False
    force_recapture: bool = False
    capture_limit: int = 64
    capture_error_mode: str = "global"
    clone_input: bool = True
    clone_output: bool = False
    pattern_fusion_pass: bool = True
    post_grad_custom_pre_pass: GraphPass | None = None
    post_grad_custom_post_pass: GraphPass | None = None
    # These are refused.
    dump_tensor_data: bool = False
    deadlock_check: bool = False
    # The rest tune the chip, or belong to a refused one.
    use_graph_pool: tuple[int, int] | None = None
    reuse_graph_pool_in_same_fx: bool = True
    frozen_parameter: bool = False
    remove_noop_ops: bool = True
    remove_cat_ops: bool = True
    inplace_pass: bool = True
    input_inplace_pass: bool = True
    static_kernel_compile: bool = False
    disable_static_kernel_compile_cache: bool = False
    super_kernel_optimize: bool = False
    super_kernel_optimize_options: Mapping[str, Any] | None = None
    super_kernel_debug_options: Mapping[str, Any] | None = None
    data_dump_stage: str = "optimized"
    data_dump_dir: str = "./"
    _vllm_aclnn_static_kernel_sym_index: int = 0
    _vllm_aclnn_static_kernel_sym_range: Sequence[int] | None = None

    def update(self, options: Mapping[str, Any]) -> None:
        """Set options by name. Raises ValueError, and sets none, if one is unknown or wrong."""
        if unknown := sorted(set(options) - {field.name for field in fields(self)}):
            raise ValueError(f"npugraph_ex has no option {', '.join(unknown)}")
        replace(self, **options).check()
        for name, value in options.items():
            setattr(self, name, value)

    def check(self) -> None:
        """Raises ValueError for a wrong value, and NotImplementedError for a refused option."""
        for field in fields(self):
            value = getattr(self, field.name)
            if field.default is not None and type(value) is not type(field.default):
                raise ValueError(
                    f"{field.name} must be a {type(field.default).__name__}, but is {value!r}"
                )
        if self.mode != "npugraph_ex":
            raise ValueError(f"mode must be 'npugraph_ex', but is {self.mode!r}")
        if self.capture_limit < 1:
            raise ValueError(f"capture_limit must be at least 1, but is {self.capture_limit}")
        for name in ("dump_tensor_data", "deadlock_check"):
            if getattr(self, name):
                raise NotImplementedError(f"softnpu does not have the option {name}")
