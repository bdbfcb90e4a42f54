"""Profiling that is switched on from outside the process. It is not provided."""

from typing import NoReturn


def _refuse(name: str) -> NoReturn:
    raise NotImplementedError(
        f"dynamic_profile.{name} is not provided by softnpu. Use torch_npu.profiler.profile."
    )


def init(path: str) -> NoReturn:
    _refuse("init")


def start(config_path: str | None = None) -> NoReturn:
    _refuse("start")


def step() -> None:
    """Servers call this whether or not a dynamic profile runs, and here none does."""
