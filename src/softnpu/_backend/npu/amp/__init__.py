"""Mixed precision: PyTorch's own, with the device filled in."""

import functools
from typing import Any

import torch

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]

custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="npu")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="npu")


class autocast(torch.amp.autocast):
    """`torch.autocast("npu")`, as a context manager or a decorator. The default is float16."""

    def __new__(
        cls, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> Any:
        # Dynamo follows autocast's state only through the base class itself.
        if torch.compiler.is_dynamo_compiling():
            return torch.amp.autocast("npu", dtype, enabled, cache_enabled)
        return super().__new__(cls)

    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("npu", dtype=dtype, enabled=enabled, cache_enabled=cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """`dynamic=False` fixes the scale. A step that overflows is skipped either way."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """End an iteration: adjust the scale if it is dynamic, or set it to `new_scale`."""
        keeps_scale = new_scale is None and not self._dynamic
        super().update(self.get_scale() if keeps_scale else new_scale)

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's entries and "dynamic", or nothing if the scaler is disabled."""
        state = super().state_dict()
        return state | {"dynamic": self._dynamic} if state else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of PyTorch's own scaler, which counts as dynamic."""
        super().load_state_dict(state_dict)
        self._dynamic = state_dict.get("dynamic", True)
