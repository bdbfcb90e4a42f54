"""Install softnpu's wheel beside one torch, and run Python there with the other arguments."""

import argparse
import os
import sys

from tools import torches
from tools.torches import BUILD, ROOT, run
from tools.wheels import build_wheel


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group", action="append", default=["test"], help="of dependencies")
    parser.add_argument("torch", type=torches.named)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    python = torches.python_with(options.torch)
    if options.torch.release is not None:  # otherwise it is .venv, which has softnpu
        os.environ["CONDA_PREFIX"] = str(python.parents[1])  # as activating does, for Inductor
        wheel = build_wheel([options.torch], options.torch.python, BUILD / "wheels")
        pip = [python, "-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
        run(*pip, *(f"--group={ROOT}/pyproject.toml:{group}" for group in options.group))
        run(*pip, "--force-reinstall", "--no-deps", wheel)
    sys.stdout.flush()
    path = os.pathsep.join([str(python.parent), os.environ["PATH"]])
    os.execve(python, [python, *options.arguments], os.environ | {"PATH": path})


if __name__ == "__main__":
    main()
