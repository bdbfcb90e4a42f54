"""Loads the compiled module, if softnpu can work in this environment."""

import sys

import torch

from softnpu._backend.compat import OLDEST_TORCH, is_supported
from softnpu._install import backends, record


def _check_environment() -> None:
    if not is_supported():
        raise ImportError(
            f"softnpu needs torch {OLDEST_TORCH} or later, but {torch.__version__} is installed."
        )
    if record.is_huawei_s_installed():
        raise ImportError(
            "Huawei's torch-npu is installed beside softnpu, and both provide torch_npu. "
            "Run `pip uninstall softnpu`, then `pip uninstall torch-npu`, and install only one."
        )
    backend = torch._C._get_privateuse1_backend_name()
    if backend != "privateuseone":
        raise ImportError(
            f"PyTorch has room for one out-of-tree device, and '{backend}' has taken it."
        )


def load_compiled_module() -> None:
    """Make `softnpu._C` the backend for this torch. Raises ImportError, with the remedy."""
    _check_environment()
    folder = backends.find()
    if folder is None:
        raise ImportError(
            f"softnpu has no backend for torch {torch.__version__} on Python "
            f"{sys.version_info.major}.{sys.version_info.minor}. Run `softnpu build` to make one."
        )
    try:
        backends.load(folder)
    except ImportError as error:
        raise ImportError(
            f"softnpu's backend does not suit this build of torch {torch.__version__}: {error}. "
            "Run `softnpu build --force` to compile one."
        ) from error
