"""Print the folder of this Python's torch, if it has one."""

import subprocess
import sys

_QUERY = """
import importlib.util
spec = importlib.util.find_spec("torch")
print(spec.submodule_search_locations[0] if spec else "")
"""


def find_torch():
    # pip hides the user's packages from a build through PYTHONPATH, which -E ignores. So that is
    # the torch to prefer, and the build's own comes second.
    for flags in (["-E"], []):
        if folder := subprocess.check_output(
            [sys.executable, *flags, "-c", _QUERY], text=True
        ).strip():
            return folder
    return ""


if __name__ == "__main__":
    print(find_torch())
