"""The `torch.backends` entry point, which runs in the middle of `import torch`."""

import sys
import warnings

from softnpu._backend import load as load_backend


def load() -> None:
    """Register the device. A failure only warns, because raising here would break torch."""
    if "torch_npu" in sys.modules:
        return  # it is blocked, or is importing torch and will register or raise when that ends
    try:
        load_backend()  # first, since it refuses to go on if torch_npu would be Huawei's
        import torch_npu  # noqa: F401
    except Exception as error:
        warnings.warn(f"softnpu did not load: {error}", stacklevel=2)
