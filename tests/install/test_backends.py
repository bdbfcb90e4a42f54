"""Choosing the compiled module, and `softnpu build`."""

import shutil
import textwrap

import pytest

from softnpu._install import backends
from tests.support import run_python


def beside(version, code, cache, **environment):
    """Run `code` where torch claims this version."""
    prelude = f"import torch; torch.__version__ = {version!r}\n"
    environment |= {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "SOFTNPU_CACHE": str(cache)}
    return run_python(prelude + textwrap.dedent(code), check=False, **environment)


@pytest.mark.parametrize(
    ("version", "series"),
    [
        ("2.10.0+cpu", "2.10"),
        ("2.7.1", "2.7"),
        ("2.14.1+cu130", "2.14"),
        ("2.9.1.post100", "2.9"),
        ("2.15.0.dev20270101+cpu", "2.15.0.dev20270101"),
        ("2.13.0a0+git1234567", "2.13.0a0"),
    ],
)
def test_releases_of_a_series_share_a_backend(monkeypatch, version, series):
    monkeypatch.setattr("torch.__version__", version)
    assert backends.name().startswith(f"torch-{series}-pybind")


@pytest.mark.parametrize(
    ("version", "remedy"),
    [("2.99.0", "Run `softnpu build`"), ("2.7.0+cpu", "needs torch 2.7.1 or later")],
)
def test_another_torch_still_works_and_torch_npu_names_the_remedy(tmp_path, version, remedy):
    code = """
        torch._import_device_backends()
        print(hasattr(torch, "npu"), torch.ones(2).sum().item())
        import torch_npu
    """
    result = beside(version, code, tmp_path)
    assert result.stdout == "False 2.0\n"
    assert result.stderr.count("softnpu did not load") == 1
    assert remedy in result.stderr.splitlines()[-1]


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The path that the cache would give the module for this torch."""
    monkeypatch.setenv("SOFTNPU_CACHE", str(tmp_path))
    backends.cached_folder().mkdir(parents=True)
    return backends.cached_folder() / backends.MODULE


def test_the_cache_comes_before_the_wheel(cached):
    shutil.copy(backends.find() / backends.MODULE, cached)
    code = "import torch, softnpu._C as C; print(C.__file__, torch.ones(2).npu().sum().item())"
    assert run_python(code).stdout.split() == [str(cached), "2.0"]


def test_a_backend_from_other_sources_is_passed_over(cached):
    cached.write_text("")
    cached.parent.rename(cached.parent.with_name("0123456789abcdef"))
    assert not backends.find().is_relative_to(backends.cache())


def test_a_backend_that_does_not_load_names_the_remedy(cached):
    cached.write_text("")
    result = run_python("import torch; print('ok'); import torch_npu", check=False)
    assert result.stdout == "ok\n"
    assert "softnpu build --force" in result.stderr.splitlines()[-1]


BUILD = "from softnpu.__main__ import main; raise SystemExit(main(['build']))"


def test_build_has_nothing_to_do_for_a_torch_that_is_served(tmp_path):
    assert "already" in run_python(BUILD, SOFTNPU_CACHE=str(tmp_path)).stdout
    assert not list(tmp_path.iterdir())


def test_build_names_a_missing_compiler(tmp_path):
    result = beside("2.99.0", BUILD, tmp_path, CXX="no-such-compiler")
    assert (result.returncode, result.stderr.count("needs a C++20 compiler")) == (2, 1)


def test_a_failed_build_leaves_only_its_log(tmp_path):
    result = beside("2.99.0", BUILD, tmp_path, CXX="false")
    [log] = (it for it in tmp_path.rglob("*") if it.is_file())
    assert result.returncode == 2
    assert "the build failed" in result.stderr and str(log) in result.stderr
