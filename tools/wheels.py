"""Build a wheel for each Python, with a backend for each torch. `make wheels` runs this."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools import torches
from tools.torches import BUILD, ROOT, run

PYTHONS = ["3.10", "3.11", "3.12", "3.13"]
# `make build` leaves it there. It depends on neither torch nor Python.
KERNELS = BUILD / "release/csrc/kernels/libkernels.a"


def pybind11_headers(version):
    folder = BUILD / f"pybind11/{version}"
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet"]
        run(*pip, "--target", folder, f"pybind11=={version}")
    return folder / "pybind11/include"


def build_backend(torch, python, pybind11, prefix):
    """Each torch has one tree, so another Python or pybind11 recompiles only the bindings."""
    print(f"torch {torch.series}, Python {python}, pybind11 {pybind11}", flush=True)
    finder = [torches.python_with(torch), ROOT / "cmake/find_torch.py"]
    settings = {
        "Python_EXECUTABLE": torches.python_of(python),
        "SOFTNPU_TORCH": subprocess.check_output(finder, text=True).strip(),
        "SOFTNPU_PYBIND11": pybind11_headers(pybind11),
        "SOFTNPU_KERNELS": KERNELS,
        "SOFTNPU_WERROR": bool(os.environ.get("WERROR")),
    }
    tree = BUILD / f"backends/{torch.series}"
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    quiet = {"stdout": subprocess.DEVNULL}
    run("cmake", "-GNinja", "-S", ROOT, "-B", tree, "-U*Python*", *defines, **quiet)
    run("cmake", "--build", tree, "--parallel", os.cpu_count(), "--", "--quiet", "-k0")
    run("cmake", "--install", tree, "--prefix", prefix, "--strip", **quiet)


def build_wheel(chosen, python, folder):
    """Returns the wheel's path, which is in `folder`."""
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        for torch in chosen:
            for pybind11 in torch.pybind11:
                build_backend(torch, python, pybind11, work)
        backends = f"--config-settings=cmake.define.SOFTNPU_BACKENDS={work}/softnpu/_compiled"
        pip = [torches.python_of(python), "-m", "pip", "wheel", "--quiet", "--no-deps"]
        run(*pip, "--wheel-dir", work, backends, ROOT)
        # This gives the oldest manylinux tag that the symbols allow. It copies no library in.
        repair = ["auditwheel", "repair", "--exclude=libtorch*", "--exclude=libc10*"]
        run(*repair, "--wheel-dir", work / "tagged", *work.glob("*.whl"), capture_output=True)
        [tagged] = (work / "tagged").iterdir()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / tagged.name).write_bytes(tagged.read_bytes())
        return folder / tagged.name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", nargs="*", type=torches.named)
    parser.add_argument("--python", nargs="*")
    options = parser.parse_args()
    for python in options.python or PYTHONS:
        print(build_wheel(options.torch or torches.TORCHES, python, ROOT / "dist"))


if __name__ == "__main__":
    main()
