"""Every change that softnpu makes to torch's own objects, where torch offers no hook."""

import contextlib
import enum
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._prims_common import suggest_memory_format

from softnpu import _C
from torch_npu._import_hook import import_after
from torch_npu.distributed import is_hccl_available
from torch_npu.npu.streams import _DEVICE_TYPE
from torch_npu.npu.utils import CANN_VERSION


class _CallingThreadEngine(torch._C._ImperativeEngine):
    """Runs backward on the thread that asked for it, once the device is in use.

    A device thread would start a second OpenMP team. With more threads than cores, libgomp stops
    spinning, and every parallel region of the process then pays for a wake-up.
    """

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        _C.start_autograd_engine()
        if not (_C.is_initialized() and torch._C._is_multithreading_enabled()):
            return super().run_backward(*args, **kwargs)
        torch._C._set_multithreading_enabled(False)
        try:
            return super().run_backward(*args, **kwargs)
        finally:
            torch._C._set_multithreading_enabled(True)


def _accept_half_input_in_recurrent_layers() -> None:
    original = torch.nn.RNNBase.check_input

    # TorchScript follows `wraps` and compiles the original.
    @functools.wraps(original)
    def check_input(self: torch.nn.RNNBase, input: Tensor, batch_sizes: Tensor | None) -> None:
        weight = self._flat_weights[0]
        if (
            input.dtype in (torch.float16, torch.bfloat16)
            and input.device.type == "npu"
            and weight is not None
            and weight.dtype == torch.float32
        ):
            input = torch.empty_like(input, dtype=weight.dtype, device="meta")
        original(self, input, batch_sizes)

    torch.nn.RNNBase.check_input = check_input  # type: ignore[method-assign]


def _name_the_device_for_dlpack() -> None:
    # The original looks for the device under the name that it had before it was renamed.
    original = Tensor.__dlpack_device__

    @functools.wraps(original)
    def dlpack_device(self: Tensor) -> tuple[enum.IntEnum, int]:
        if self.device.type == "npu":
            return torch.utils.dlpack.DLDeviceType.kDLExtDev, self.device.index
        return original(self)

    Tensor.__dlpack_device__ = dlpack_device  # type: ignore[method-assign]


def _answer_without_starting_the_device() -> None:
    """Dynamo and the optimizers ask these in any program, which could then no longer fork."""
    native: Any = torch._C
    stream, synchronize = native._accelerator_getStream, native._accelerator_synchronizeDevice

    def current_stream(index: int) -> Any:
        if _C.is_initialized():
            return stream(index)
        index = _C.checked_index(index)
        return torch.Stream(stream_id=0, device_index=index, device_type=_DEVICE_TYPE)

    def synchronize_device(index: int) -> None:
        synchronize(index) if _C.is_initialized() else _C.checked_index(index)

    native._accelerator_getDeviceIndex = _C.current_device
    native._accelerator_getStream = current_stream
    native._accelerator_synchronizeDevice = synchronize_device


def _be_no_accelerator_without_devices() -> None:
    """PyTorch takes any plug-in for the accelerator, whether it has a device or not."""

    def accelerator() -> torch.device | None:
        if _C.device_count() > 0:
            return torch.device("npu")
        return torch.device("cuda") if torch.backends.cuda.is_built() else None

    native: Any = torch._C
    native._accelerator_getAccelerator = accelerator
    native._get_accelerator = lambda check=False: accelerator() or torch.device("cpu")


def _give_fake_convolutions_the_kernel_s_strides() -> None:
    """PyTorch takes any plug-in's result to be contiguous. See csrc/ops/aten/convolution.cpp."""
    original = torch._C._conv_determine_backend_memory_format

    def format_of_results(input: Tensor, weight: Tensor, backend: Any) -> torch.memory_format:
        if input.device.type != "npu":
            return original(input, weight, backend)
        own = suggest_memory_format(input)
        return suggest_memory_format(weight) if own == torch.contiguous_format else own

    torch._C._conv_determine_backend_memory_format = format_of_results


def _device_types_of(backend: dist.Backend) -> set[str]:
    return set(dist.distributed_c10d.BackendConfig(backend).get_device_backend_map())


def _hccl_of(group: dist.ProcessGroup) -> Any:
    device = torch.device("npu")
    backend = group._get_backend(device) if device in group._device_types else None
    return backend if isinstance(backend, _C.ProcessGroupHCCL) else None


def _end_failed_batches() -> None:
    """After an error in a batch, torch would only collect the group's later collectives."""
    c10d: Any = dist.distributed_c10d
    original = c10d._coalescing_manager

    @contextlib.contextmanager
    @functools.wraps(original)
    def manager(group: Any = None, device: Any = None, async_ops: bool = False) -> Iterator[Any]:
        group = group or c10d._get_default_group()
        try:
            with original(group, device, async_ops) as batch:
                yield batch
        except BaseException:
            if _hccl_of(group) is not None:
                c10d._world.pg_coalesce_state.pop(group, None)
                with contextlib.suppress(RuntimeError):  # it may not have begun, or have ended
                    group._end_coalescing(torch.device("npu"))
            raise

    c10d._coalescing_manager = dist._coalescing_manager = manager


def _keep_callbacks_out_of_batches() -> None:
    """hccl's callbacks run beside the program, and torch keeps an open batch for all threads."""
    world = type(dist.distributed_c10d._world)
    original: Any = world.pg_coalesce_state
    own = threading.local()

    def batches(self: Any) -> Any:
        return vars(own).setdefault("batches", {}) if _C.is_in_callback() else original.fget(self)

    world.pg_coalesce_state = property(batches)  # type: ignore[assignment, method-assign]


def _set_hccl_s_timeout_too() -> None:
    c10d: Any = dist.distributed_c10d
    original = c10d._set_pg_timeout

    @functools.wraps(original)
    def set_timeout(timeout: Any, group: Any = None) -> None:
        chosen = group or c10d._get_default_group()
        hccl = None if c10d._rank_not_in_group(chosen) else _hccl_of(chosen)
        if hccl is not None:
            hccl._set_default_timeout(timeout)
        if hccl is None or len(chosen._device_types) > 1:
            original(timeout, group)

    c10d._set_pg_timeout = set_timeout


def _keep_gloo_beside_hccl() -> None:
    """Once there is an accelerator and a plug-in backend, torch's defaults leave the CPU out."""
    c10d = dist.distributed_c10d
    configure, create = c10d.BackendConfig.__init__, c10d._new_process_group_helper
    kinds: Any = dist.ProcessGroup.BackendType

    @functools.wraps(configure)
    def configure_both(self: c10d.BackendConfig, backend: dist.Backend) -> None:
        unnamed = backend == dist.Backend.UNDEFINED and _C.device_count() > 0
        configure(self, dist.Backend("cpu:gloo,npu:hccl") if unnamed else backend)

    @functools.wraps(create)
    def create_with_default(*args: Any, **kwargs: Any) -> Any:
        # A new group inherits the world's device, which Gloo serves only if it is CUDA's.
        device, backend = kwargs.get("device_id"), args[3] if len(args) > 3 else kwargs["backend"]
        if device and device.type == "npu" and "npu" not in _device_types_of(backend):
            kwargs["device_id"] = None
        group, store = create(*args, **kwargs)
        if type(group) is dist.ProcessGroup and group.name() == "undefined":
            names = c10d._world.pg_backend_config[group]
            if "gloo" in names or "hccl" in names:
                group._set_default_backend(kinds.GLOO if "gloo" in names else kinds.CUSTOM)
        return group, store

    c10d.BackendConfig.__init__ = configure_both  # type: ignore[method-assign]
    c10d._new_process_group_helper = create_with_default


def _compile_device_graphs_with_our_settings() -> None:
    # Inductor has one table of decompositions and one configuration for all devices.
    backend = torch._TorchCompileInductorWrapper
    original = backend.__call__

    @functools.wraps(original)
    def call(self: Any, graph: Any, inputs: Any, *, config_patches: Any = None) -> Any:
        from torch_npu._inductor import graphs

        if not graphs.touches_device(graph):
            return original(self, graph, inputs, config_patches=config_patches)  # type: ignore[no-untyped-call]
        return graphs.compile_graph(graph, inputs, self.config | (config_patches or {}), self.name)

    backend.__call__ = call  # type: ignore[method-assign]


def apply() -> None:
    _compile_device_graphs_with_our_settings()
    torch.version.cann = CANN_VERSION  # type: ignore[attr-defined]
    dist.is_hccl_available = is_hccl_available  # type: ignore[attr-defined]
    _answer_without_starting_the_device()
    _be_no_accelerator_without_devices()
    _give_fake_convolutions_the_kernel_s_strides()
    _keep_gloo_beside_hccl()
    _end_failed_batches()
    _keep_callbacks_out_of_batches()
    _set_hccl_s_timeout_too()
    _name_the_device_for_dlpack()
    # So that a lazy module can move to the device before its first call.
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(Tensor.npu)  # type: ignore[attr-defined]
    torch.autograd.Variable._execution_engine = _CallingThreadEngine()
    _accept_half_input_in_recurrent_layers()
    # These parts of torch are slow to load, so their changes wait for them.
    import_after("torch.nn.attention.flex_attention", "torch_npu._flex_attention")
    import_after("torch.utils.flop_counter", "torch_npu._flop_counter")
    import_after("torch.distributed.tensor", "torch_npu.distributed._sharding")
    import_after(
        "torch.distributed.tensor.experimental._context_parallel._attention",
        "torch_npu.distributed._context_parallel",
    )
