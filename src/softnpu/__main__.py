"""The `softnpu` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from softnpu._backend import load
from softnpu._version import TORCH_NPU_VERSION, __version__
from softnpu.checker import command


def _describe() -> dict[str, object]:
    load()
    import torch

    from softnpu import _C
    from softnpu._backend import npu

    versions = {
        "softnpu": __version__,
        "torch": torch.__version__,
        "torch_npu (presented)": TORCH_NPU_VERSION,
        "CANN (presented)": npu.utils.get_cann_version(),
    }
    machine: dict[str, object] = {"devices": npu.device_count()}
    if npu.is_available():
        machine["chip"] = f"{npu.get_device_name()} (SoC version {npu.get_soc_version()})"
        machine["memory"] = f"{npu.memory._format_bytes(npu.mem_get_info()[1])} a device"
    machine["instruction set"] = f"{_C.active_isa()} (of {', '.join(_C.supported_isas())})"
    machine["threads"] = torch.get_num_threads()
    return versions | machine


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, or `arguments` in its place, and return the exit status."""
    parser = _Parser(
        prog="softnpu", description="A torch_npu without the chip.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the versions and the machine that is presented")
    purpose = "run a program, and report what would fail on the chip"
    command.add_arguments(
        commands.add_parser("check", help=purpose, description=purpose, allow_abbrev=False)
    )
    options = parser.parse_args(arguments)
    try:
        if options.command == "check":
            return command.run(options)
        for name, value in _describe().items():
            print(f"{name:22} {value}")
    except (ImportError, OSError, ValueError) as error:
        print(f"softnpu: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
