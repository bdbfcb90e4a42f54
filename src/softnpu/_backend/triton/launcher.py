"""Loads programs and launches them, as Triton's `CompiledKernel` asks."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from triton.runtime.jit import TensorWrapper

from softnpu import _C
from softnpu._backend.npu._device import _NPUDeviceProperties
from softnpu._backend.triton.assembly import lane_of

_launch = torch.ops.softnpu.triton_launch.default
_FORMATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}


@dataclass(frozen=True)
class Program:
    """A kernel that the machine holds."""

    number: int
    parameters: list[dict[str, Any]]


def get_device_properties(device: int) -> dict[str, Any]:
    """What triton-ascend's driver reports. Kernels size their grids by the numbers of cores."""
    chip = _NPUDeviceProperties  # its defaults, since an instance would start the device
    return {
        "max_shared_mem": 1,
        "num_aicore": chip.cube_core_num,
        "num_vectorcore": chip.vector_core_num,
    }


def load_binary(name: str, binary: bytes, shared: int, device: int) -> tuple[Any, ...]:
    """Returns a module, a function, registers, spills and the most threads, as on a GPU."""
    source = json.loads(binary)
    program = Program(_C.load_triton_program(source), source["parameters"])
    return program, program, 0, 0, 1 << 30


def unload_module(module: Program) -> None:
    """Programs stay, because a graph may still launch them."""


def _runtime_arguments(kinds: Sequence[Any], values: Sequence[Any]) -> Iterator[Any]:
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _runtime_arguments(kind, value)
        elif kind != "constexpr":
            yield value


def _lane(value: Any, element: str) -> int:
    if not element.startswith("i"):
        rounded = torch.tensor(value, dtype=_FORMATS.get(element, torch.float64), device="cpu")
        return lane_of(rounded.item())
    half = 1 << int(element[1:]) - 1
    return (int(value) + half) % (2 * half) - half


class Launcher:
    """One for each compiled kernel."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self.kinds = list(source.signature.values())

    def __call__(self, x: int, y: int, z: int, stream: int, program: Program, *rest: Any) -> None:
        """Launch on the current stream."""
        _, description, enter_hook, exit_hook, *values = rest
        read: list[torch.Tensor] = []
        written: list[torch.Tensor] = []
        numbers = []
        arguments = _runtime_arguments(self.kinds, values)
        for parameter, value in zip(program.parameters, arguments, strict=True):
            if not parameter["element_bytes"]:
                numbers.append(_lane(value, parameter["element"]))
                continue
            tensor = value.base if isinstance(value, TensorWrapper) else value
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"{parameter['name']} must be a tensor, but got {type(value)}")
            (written if parameter["is_written"] else read).append(tensor)
        if enter_hook:
            enter_hook(description)
        device = torch.device("npu", _C.current_device())
        _launch(read, written, numbers, program.number, (x, y, z), device)
        if exit_hook:
            exit_hook(description)
