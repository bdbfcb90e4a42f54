"""Every change that softnpu makes to torch's own objects, where torch offers no hook."""

import enum
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from softnpu import _C
from torch_npu.distributed import is_hccl_available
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


def _keep_gloo_beside_hccl() -> None:
    """Once there is an accelerator and a plug-in backend, torch's defaults leave the CPU out."""
    c10d = dist.distributed_c10d
    configure, create = c10d.BackendConfig.__init__, c10d._new_process_group_helper
    kinds: Any = dist.ProcessGroup.BackendType

    @functools.wraps(configure)
    def configure_both(self: c10d.BackendConfig, backend: dist.Backend) -> None:
        unnamed = backend == dist.Backend.UNDEFINED
        configure(self, dist.Backend("cpu:gloo,npu:hccl") if unnamed else backend)

    @functools.wraps(create)
    def create_with_default(*args: Any, **kwargs: Any) -> Any:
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
    _keep_gloo_beside_hccl()
    _name_the_device_for_dlpack()
    # So that a lazy module can move to the device before its first call.
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(Tensor.npu)  # type: ignore[attr-defined]
    torch.autograd.Variable._execution_engine = _CallingThreadEngine()
    _accept_half_input_in_recurrent_layers()
