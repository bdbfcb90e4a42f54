"""softnpu: a drop-in torch_npu that needs no Ascend chip.

Importing this package does not import torch, because torch imports it while starting.

PYTEST_DONT_REWRITE, or pytest warns if it finds its plugin's package imported already.
"""

from typing import TYPE_CHECKING, Any

from softnpu._version import __version__ as __version__

if TYPE_CHECKING:
    from softnpu.checker.context import CheckError, check

__all__ = ["CheckError", "check"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'softnpu' has no attribute {name!r}")
    from softnpu.checker import context

    return getattr(context, name)
