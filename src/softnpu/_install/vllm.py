"""`softnpu install-vllm`: installs vLLM and vllm-ascend, without what they need only for a chip."""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
from importlib import metadata

from softnpu._install import stand_ins
from softnpu._install.versions import series_of

# vLLM's release and vllm-ascend's, for each torch.
RELEASES: dict[tuple[int, ...], tuple[str, str]] = {
    (2, 10): ("0.27.1", "0.27.1rc1"),
    (2, 13): ("0.35.0", "0.35.0rc1"),
}
# Of the requirements that those declare: torch and its relatives, code for the chip, tools for
# building that, and optional accelerators.
_LEFT_OUT = re.compile(
    r"torch.*|triton.*|mindie.*|memfabric.*|memcache.*|cmake|pybind11|pandas-stubs|pip|setuptools.*"
    r"|arctic-inference|fastokens"
)
# vllm-ascend 0.27 asks for a FastAPI that vLLM's other requirements rule out, and pip then settles
# on one from 2018.
_FIRST_COUNTS = {"fastapi"}
_TRITON = "triton==3.6.0"  # the release that vllm-ascend's kernels are written for
# The last release that imports without its compiled part, which on PyPI needs CUDA's torch.
_PLAIN_TORCHVISION = "torchvision==0.16.2"


def _pip(*arguments: str, **variables: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--no-warn-conflicts", *arguments]
    if subprocess.run(command, env=os.environ | variables).returncode:
        raise OSError("pip failed, for the reason above. The command can be run again.")


def _from_source(name: str, version: str, **variables: str) -> None:
    options = "--no-deps", "--no-build-isolation", f"--no-binary={name}"
    _pip(*options, f"{name}=={version}", **variables)


def _requirements(*packages: str) -> list[str]:
    """Where two packages name the same one, the later one's versions count, as a rule."""
    by_name: dict[str, list[str]] = {}
    extras = []
    for package in packages:
        own: dict[str, list[str]] = {}
        for requirement in metadata.requires(package) or ():
            name = re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")
            if not _LEFT_OUT.fullmatch(name) and "extra ==" not in requirement:
                own.setdefault(name, []).append(requirement)
                extras += re.findall(r"^[\w.-]+\[.*?\]", requirement)
        by_name |= {name: own[name] for name in own if name not in _FIRST_COUNTS & by_name.keys()}
    return extras + [requirement for own in by_name.values() for requirement in own]


def run(options: argparse.Namespace) -> int:
    """Install the releases for the torch in use, and return the exit status."""
    import torch

    if series_of(torch.__version__) not in RELEASES:
        known = " or ".join(".".join(map(str, series)) for series in RELEASES)
        raise ValueError(f"vllm-ascend needs torch {known}, but {torch.__version__} is installed")
    vllm, ascend = RELEASES[series_of(torch.__version__)]
    _pip("setuptools>=77.0.3,<81", "setuptools-scm>=8", "setuptools-rust", "jinja2", "wheel")
    # The wheels hold code for CUDA and for CANN, and so do not load. The failing cargo leaves out
    # vLLM's optional front end in Rust.
    _from_source(
        "vllm", vllm, VLLM_TARGET_DEVICE="empty", VLLM_VERSION_OVERRIDE=vllm, CARGO="false"
    )
    _from_source("vllm-ascend", ascend, SOC_VERSION="ascend910b1", COMPILE_CUSTOM_KERNELS="0")
    needed = [f"torch=={metadata.version('torch')}", *_requirements("vllm", "vllm-ascend")]
    if importlib.util.find_spec("triton") is None:
        needed.append(_TRITON)
    if importlib.util.find_spec("torchvision") is None and torch.version.cuda is None:
        _pip("--no-deps", _PLAIN_TORCHVISION)
    elif torch.version.cuda is not None:
        needed.append("torchvision")
    _pip(*needed)
    stand_ins.install()
    print(f"vLLM {vllm} and vllm-ascend {ascend} are installed.")
    return 0
