"""The devices' default generators. Seeding does not initialise the device."""

from collections.abc import Iterable

import torch

import softnpu._C as _C
from softnpu._backend.npu._device import Device, _get_device_index, device_count

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def _generator(device: Device = None) -> torch.Generator:
    return _C.default_generator(_get_device_index(device))


def get_rng_state(device: Device = "npu") -> torch.Tensor:
    """A device's seed and offset, as a uint8 tensor on the CPU."""
    return _generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    """The result of `get_rng_state` for each device, in order of index."""
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state(new_state: torch.Tensor, device: Device = "npu") -> None:
    """Take a device's generator back to a state from `get_rng_state`."""
    _generator(device).set_state(new_state)


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    """Give the first state to device 0, the second to device 1, and so on."""
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    """Seed the current device's generator alone."""
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Give every device's generator the same seed, as `torch.manual_seed` does."""
    # The device count may still change, until the device is initialised.
    for index in range(_C.MAX_DEVICES):
        _C.default_generator(index).manual_seed(int(seed))


def seed() -> None:
    """Give the current device's generator an unpredictable seed."""
    _generator().seed()


def seed_all() -> None:
    """Give every device's generator the same unpredictable seed."""
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    """The seed that the current device's generator last started from."""
    return _generator().initial_seed()
