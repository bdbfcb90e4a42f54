"""Profiling that is switched on from outside the process. It is not provided."""

from typing import NoReturn


def _refuse(name: str) -> NoReturn:
    raise NotImplementedError(
        f"dynamic_profile.{name} is not provided by softnpu. Use torch_npu.profiler.profile."
    )


def init(path: str) -> NoReturn:
    """Raises NotImplementedError. On the chip, it watches `path` for requests to profile."""
    _refuse("init")


def start(config_path: str | None = None) -> NoReturn:
    """Raises NotImplementedError. On the chip, it requests a profile from inside the program."""
    _refuse("start")


def step() -> None:
    """Servers call this whether or not a dynamic profile runs, and here none does."""
