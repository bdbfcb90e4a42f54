"""torch.npu.FloatTensor, torch.npu.FloatStorage and their kin."""

from typing import Any

import torch

from softnpu._backend.npu._device import Device, _get_device_index

_DTYPES = {
    "BFloat16": torch.bfloat16,
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Short": torch.int16,
}


class _TensorType(type):
    dtype: torch.dtype
    layout = torch.strided
    is_npu = True
    is_cuda = is_sparse = False

    def __call__(cls, *args: Any, device: Device = None) -> torch.Tensor:
        model = torch.empty(0, dtype=cls.dtype, device=f"npu:{_get_device_index(device)}")
        return model.new(*args)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor) and instance.type() == cls.__name__


def _tensor_type(kind: str, dtype: torch.dtype) -> type:
    # Tensor.type() identifies a class by its full name.
    members = {"dtype": dtype, "__module__": "torch.npu", "__qualname__": f"{kind}Tensor"}
    members["__doc__"] = f"The legacy type of the device's {dtype} tensors."
    return _TensorType(f"torch.npu.{kind}Tensor", (), members)


def _storage_type(kind: str, dtype: torch.dtype) -> type:
    members = {"dtype": dtype, "_dtype": dtype, "__module__": "torch.npu"}
    members["__doc__"] = f"The legacy type of the device's {dtype} storages."
    storage_type = type(f"{kind}Storage", (torch.storage._LegacyStorage,), members)
    torch._storage_classes.add(storage_type)
    return storage_type


TYPES = {
    **{f"{kind}Tensor": _tensor_type(kind, dtype) for kind, dtype in _DTYPES.items()},
    **{f"{kind}Storage": _storage_type(kind, dtype) for kind, dtype in _DTYPES.items()},
}
