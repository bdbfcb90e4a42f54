import importlib
import os

import pytest
import torch

import torch_npu  # noqa: F401
from softnpu._backend.compat import SERIES

pytest.register_assert_rewrite("tests.support")


def pytest_configure(config):
    if SERIES < (2, 8):
        # This import walks torch.ops, which still lists the operators that a test has removed.
        importlib.import_module("torch._inductor.decomposition")
    # The programs that tests start import from `tests` too.
    paths = [str(config.rootpath), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """A function that sets the thread count for the rest of the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def internal_formats():
    torch.npu.config.allow_internal_format = True
    yield
    torch.npu.config.allow_internal_format = False
