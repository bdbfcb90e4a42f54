"""The backend npu, which is TorchAir, and its nested configuration."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from softnpu._backend.graph_mode.compiler import Backend, FxCompiler
from softnpu._backend.graph_mode.options import Options

# Each setting's path, and its default.
_OBEYED = {
    "mode": "max-autotune",
    "post_grad_custom_pre_pass": None,
    "post_grad_custom_post_pass": None,
    "debug.run_eagerly": False,
    "debug.aclgraph.clone_input": True,
    "debug.aclgraph.enable_output_clone": False,
    "debug.aclgraph.static_capture_size_limit": 64,
    "experimental_config.pattern_fusion_pass": True,
}
# These would write files about the chip's own graph.
_REFUSED = """
    debug.data_dump.type debug.deadlock_check debug.fx_summary.type debug.graph_dump.type
    dump_config.dump_config_path dump_config.enable_dump ge_config.export_compile_stat
    export.experimental.auto_atc_config_generated export.experimental.enable_record_nn_module_stack
""".split()  # noqa: SIM905
# These tune the chip, or belong to a refused one.
_WITHOUT_EFFECT = """
    aclgraph_config.use_custom_pool debug.aclgraph.disable_mempool_reuse_in_same_fx
    debug.aclgraph.disable_reinplace_inplaceable_ops_pass
    debug.aclgraph.disable_reinplace_input_mutated_ops_pass
    debug.data_dump.filter debug.data_dump.path debug.graph_dump.path
    dump_config.dump_data dump_config.dump_layer dump_config.dump_mode dump_config.dump_path
    dump_config.dump_step dump_config.quant_dumpable
    experimental_config.aclgraph._aclnn_static_shape_kernel
    experimental_config.aclgraph._aclnn_static_shape_kernel_sym_value_range
    experimental_config.cc_parallel_enable experimental_config.enable_ref_data
    experimental_config.enable_view_optimize experimental_config.frozen_parameter
    experimental_config.jit_compile experimental_config.keep_inference_input_mutations
    experimental_config.remove_noop_ops experimental_config.static_model_ops_lower_limit
    experimental_config.tiling_schedule_optimize experimental_config.topology_sorting_strategy
    fusion_config.fusion_switch_file ge_config.aicore_num ge_config.enable_single_stream
    ge_config.oo_constant_folding ge_config.oo_dead_code_elimination ge_config.oo_level
    ge_config.optimization_switch inference_config.dynamic_gears_merge_policy
""".split()  # noqa: SIM905
_MODES = ("max-autotune", "reduce-overhead")


class _Group:
    """The settings whose paths start with `prefix`, as attributes."""

    _values: dict[str, Any]
    _prefix: str

    def __init__(self, values: dict[str, Any], prefix: str) -> None:
        vars(self).update(_values=values, _prefix=prefix)

    def __getattr__(self, name: str) -> Any:
        values, path = vars(self).get("_values", {}), vars(self).get("_prefix", "") + name
        if any(it.startswith(f"{path}.") for it in values):
            return _Group(values, f"{path}.")
        if path not in values:
            raise AttributeError(f"CompilerConfig has no setting {path}")
        return values[path]

    def __setattr__(self, name: str, value: Any) -> None:
        path = self._prefix + name
        if path not in self._values:
            raise AttributeError(f"CompilerConfig has no setting {path}")
        if path in _REFUSED and value:
            raise NotImplementedError(f"softnpu does not have the setting {path}")
        if path == "mode" and value not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, but is {value!r}")
        self._values[path] = value


class CompilerConfig(_Group):
    """TorchAir's settings. docs/compile.md lists those that have an effect."""

    def __init__(self) -> None:
        super().__init__(dict.fromkeys(_REFUSED + _WITHOUT_EFFECT) | _OBEYED, "")


def get_compiler(compiler_config: CompilerConfig | None = None) -> FxCompiler:
    """A compiler of graphs that AOTAutograd has traced, for a backend of your own."""
    config = compiler_config or CompilerConfig()
    options = Options(
        force_eager=config.mode != "reduce-overhead" or config.debug.run_eagerly,
        capture_limit=config.debug.aclgraph.static_capture_size_limit,
        clone_input=config.debug.aclgraph.clone_input,
        clone_output=config.debug.aclgraph.enable_output_clone,
        pattern_fusion_pass=config.experimental_config.pattern_fusion_pass,
        post_grad_custom_pre_pass=config.post_grad_custom_pre_pass,
        post_grad_custom_post_pass=config.post_grad_custom_post_pass,
    )
    return FxCompiler(options, config)


def get_npu_backend(
    *,
    compiler_config: CompilerConfig | None = None,
    custom_decompositions: Mapping[Any, Callable[..., Any]] | None = None,
) -> Backend:
    """A backend for `torch.compile`."""

    def npu(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return get_compiler(compiler_config).compile_model(
            gm, example_inputs, custom_decompositions
        )

    return npu


def patch_for_hcom() -> None:
    """Lets torch 2.1 trace collectives. Later versions do that by themselves."""
