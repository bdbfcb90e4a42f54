"""Run clang-tidy on every source file of a build folder, each once."""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# With -Werror, clang would fail on GCC's pragmas and on its standard library.
GCC_ONLY = re.compile(r"--param=\S+|-Winvalid-pch|-Wno-maybe-uninitialized|-Werror\b")


def main():
    commands = {}
    # Of a kernel's builds, the last and widest one stays.
    for entry in json.loads(Path(sys.argv[1], "compile_commands.json").read_text()):
        if "cmake_pch" not in entry["file"]:
            # Past the driver, -include takes the header and not GCC's precompiled form of it.
            command = GCC_ONLY.sub("", entry["command"]).replace(
                "-include ", "-Xclang -include -Xclang "
            )
            commands[entry["file"]] = entry | {"command": command}
    files = [file for file in commands if any(part in file for part in sys.argv[2:] or [""])]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        Path(folder, "compile_commands.json").write_text(json.dumps(list(commands.values())))

        # clang-tidy's wheel has no omp.h. GCC's serves, but for one attribute.
        header = subprocess.check_output(["g++", "-print-file-name=include/omp.h"], text=True)
        Path(folder, "omp.h").symlink_to(header.strip())
        extra = [f"--extra-arg={flag}" for flag in (f"-isystem{folder}", "-D__malloc__(x)=")]

        def check(file):
            command = ["clang-tidy", "--quiet", *extra, "-p", folder, file]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                print(result.stdout, result.stderr, flush=True)
            return result.returncode == 0

        failures = list(pool.map(check, files)).count(False)
    print(f"clang-tidy: {failures} of {len(files)} files have findings")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
