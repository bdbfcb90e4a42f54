"""softnpu: a drop-in torch_npu that needs no Ascend chip.

Importing this package does not import torch, because torch imports it while starting. Nor does it
import `typing`, because softnpu.pth imports it in every process.

PYTEST_DONT_REWRITE, or pytest warns if it finds its plugin's package imported already.
"""

from softnpu._version import __version__ as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from softnpu.checker.context import CheckError, check

__all__ = ["CheckError", "check"]


def __getattr__(name: str) -> "Any":
    if name not in __all__:
        raise AttributeError(f"module 'softnpu' has no attribute {name!r}")
    from softnpu.checker import context

    return getattr(context, name)
