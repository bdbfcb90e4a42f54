"""The stages from a kernel's source to a program, as Triton's `compile` asks for them."""

import functools
import hashlib
import json
from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType
from typing import Any

from triton._C.libtriton import ir
from triton.backends.compiler import BaseBackend, GPUTarget

from softnpu._version import __version__


@dataclass(frozen=True)
class Options:
    """What a launch may be given besides the kernel's arguments, and what the front end reads."""

    debug: bool = False
    sanitize_overflow: bool = True
    arch: str = ""
    backend_name: str = "npu"
    supported_fp8_dtypes: tuple[str, ...] = ("fp8e4nv", "fp8e5")
    deprecated_fp8_dot_operand_dtypes: tuple[str, ...] = ()
    default_dot_input_precision: str = "ieee"
    allowed_dot_input_precisions: tuple[str, ...] = ("ieee", "hf32", "tf32", "tf32x3")
    max_num_imprecise_acc_default: int = 0
    # The rest tune the code for a chip, and have no effect here.
    num_warps: int = 4
    num_ctas: int = 1
    num_stages: int = 2
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False
    extern_libs: Any = None
    ir_override: str | None = None
    instrumentation_mode: str = ""
    multibuffer: bool | None = None
    unit_flag: bool | None = None
    sync_solver: bool | None = None
    compile_mode: str | None = None
    force_simt_only: bool | None = None
    enable_auto_bind_sub_block: bool | None = None
    enable_hivm_auto_cv_balance: bool | None = None
    enable_mixed_cv: bool | None = None
    enable_graph_optimize: bool | None = None
    has_auto_blockify_blacklist_op: bool | None = None
    limit_auto_multi_buffer_of_local_buffer: str | None = None
    limit_auto_multi_buffer_only_for_local_buffer: bool | None = None
    set_workspace_multibuffer: int | None = None
    tile_mix_cube_loop: int | None = None
    tile_mix_vector_loop: int | None = None

    def hash(self) -> str:
        """A part of the key in Triton's cache."""
        return hashlib.sha256(repr(self).encode()).hexdigest()


def _generic_form(module: Any, metadata: dict[str, Any]) -> str:
    """MLIR prints a module so if it is not valid. Triton's bindings have no other way to ask."""
    builder = ir.builder(module.context)
    signature = builder.get_function_ty([], [])
    unfinished = builder.get_or_insert_function(module, "<unfinished>", signature, "private", False)
    module.push_back(unfinished)
    unfinished.add_entry_block()
    return str(module)


def _program(text: str, metadata: dict[str, Any]) -> bytes:
    from softnpu._backend.triton.lowering import lower

    program = lower(text)
    metadata.update(name=program["name"], shared=0)
    return json.dumps(program).encode()


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


class NpuBackend(BaseBackend):  # type: ignore[misc]
    """None of Triton's passes run, since they refuse blocks whose size is no power of two."""

    binary_ext = "npubin"

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        """Whether it is the target that our driver names."""
        return bool(target.backend == "npu")

    def hash(self) -> str:
        """A part of the key in Triton's cache, so that no other release reads our programs."""
        return f"softnpu-{__version__}-{_source_digest()}"

    def parse_options(self, options: dict[str, Any]) -> Options:
        """Triton passes the kernel's keyword arguments too, and refuses unknown ones itself."""
        given = {it.name: options[it.name] for it in fields(Options) if it.name in options}
        # Overflow is asserted only in debugging, but its arithmetic would always be done.
        checks = given.get("debug") and given.get("sanitize_overflow", True)
        given.update(arch=self.target.arch, sanitize_overflow=bool(checks))
        return Options(**given)

    def add_stages(self, stages: dict[str, Any], options: Options, language: Any) -> None:
        """The IR as text, and then the program as JSON."""
        stages.update(ttir=_generic_form, npubin=_program)

    def load_dialects(self, context: Any) -> None:
        """Triton's own are all that is needed."""

    def get_codegen_implementation(self, options: Options) -> dict[str, Any]:
        """`tl.dot` takes any sizes."""
        return {"min_dot_size": lambda left, right: (1, 1, 1)}

    def get_module_map(self) -> dict[str, ModuleType]:
        """Triton's portable `libdevice` stands for ours."""
        from softnpu._backend.triton.cann import libdevice

        return {"triton.language.extra.libdevice": libdevice}

    def pack_metadata(self, metadata: Any) -> tuple[()]:
        """A launch needs none."""
        return ()
