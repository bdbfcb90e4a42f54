"""Checks that must pass before the compiled module is loaded."""

import sys
from importlib import metadata

TORCH_VERSION = "2.13.0"


def check_environment() -> None:
    """Raise ImportError, with the remedy, if softnpu cannot work in this environment."""
    torch = sys.modules["torch"]
    if torch.__version__.partition("+")[0] != TORCH_VERSION:
        raise ImportError(
            f"softnpu is built for torch {TORCH_VERSION}, but torch {torch.__version__} is "
            f"installed. Run: pip install torch=={TORCH_VERSION}"
        )
    # Our own record under that name, torch_npu.egg-info, is the one that requires softnpu.
    if any(found.requires != ["softnpu"] for found in metadata.distributions(name="torch-npu")):
        raise ImportError(
            "Huawei's torch-npu is installed beside softnpu, and both provide torch_npu. "
            "Run `pip uninstall softnpu`, then `pip uninstall torch-npu`, and install only one."
        )
    backend = torch._C._get_privateuse1_backend_name()
    if backend != "privateuseone":
        raise ImportError(
            f"PyTorch has room for one out-of-tree device, and '{backend}' has taken it."
        )
