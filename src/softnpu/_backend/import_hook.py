"""Imports one module after another, for parts of torch that are slow to load and have no hook."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class _Follower:
    """A finder that lengthens the loading of one module, and then withdraws."""

    def __init__(self, leader: str, follower: str) -> None:
        self.leader, self.follower = leader, follower

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self.leader else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_both(module: ModuleType) -> None:
            execute(module)
            # Not in place: another thread may be walking the list.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            importlib.import_module(self.follower)

        spec.loader.exec_module = execute_both  # type: ignore[method-assign]
        return spec


def import_after(leader: str, follower: str) -> None:
    """Import `follower` as soon as `leader` has loaded, which may be now."""
    if leader in sys.modules:
        importlib.import_module(follower)
    else:
        sys.meta_path.insert(0, _Follower(leader, follower))
