"""A stand-in for the driver's program `npu-smi`. It describes the devices that are presented."""

import argparse
import os
import shutil
import sys
from pathlib import Path

from softnpu._backend import load
from softnpu._install.stand_ins import is_ours


def _real_program() -> str | None:
    found = (shutil.which("npu-smi", path=folder) for folder in os.get_exec_path())
    return next((it for it in found if it and not is_ours(Path(it))), None)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="npu-smi", description="softnpu's stand-in for npu-smi")
    parser.add_argument("command", choices=["info"])
    question = parser.add_mutually_exclusive_group()
    question.add_argument("-l", action="store_true", help="list the cards")
    question.add_argument("-m", action="store_true", help="map cards to chips")
    question.add_argument("-t", choices=["board", "health"], help="describe one card")
    parser.add_argument("-i", type=int, help="the card")
    parser.add_argument("-c", type=int, choices=[0], help="the chip on it")
    return parser.parse_args()


def _board(name: str) -> dict[str, str]:
    """Where a name has two parts, as Ascend910_9391 has, the driver gives them apart."""
    chip, _, model = name.partition("_")
    if model:
        return {"NPU Name": model, "Chip Name": chip}
    return {"Chip Type": "Ascend", "Chip Name": name.removeprefix("Ascend")}


def _print_fields(fields: dict[str, object]) -> None:
    for name, value in fields.items():
        print(f"\t{name:<30} : {value}")


def main() -> None:
    """Answer the command line, or hand it to a real npu-smi that is on the PATH."""
    if real := _real_program():
        os.execv(real, [real, *sys.argv[1:]])
    options = _parse()
    load()
    from softnpu._backend import npu

    cards = range(npu.device_count())
    if not cards:
        sys.exit("npu-smi: softnpu presents no device")
    if (options.t or options.i is not None) and options.i not in cards:
        sys.exit(f"npu-smi: -i must name a card from 0 to {cards[-1]}")
    name = npu.get_device_name()
    if options.l:
        _print_fields({"Total Count": len(cards)})
        for card in cards:
            _print_fields({"NPU ID": card, "Chip Count": 1})
    elif options.m:
        rows = [("NPU ID", "Chip ID", "Chip Logic ID", "Chip Phy-ID", "Chip Name")]
        for row in rows + [(str(card), "0", str(card), str(card), name) for card in cards]:
            print("\t" + "".join(f"{cell:<16}" for cell in row).rstrip())
    elif options.t:
        _print_fields(
            {"NPU ID": options.i, **(_board(name) if options.t == "board" else {"Health": "OK"})}
        )
    else:
        print("softnpu's stand-in for npu-smi. There is no chip, so it has no power or processes.")
        print(f"| NPU | {'Name':<16} | Health | Memory (MB) |")
        for card in cards if options.i is None else [options.i]:
            memory = npu.get_device_properties(card).total_memory >> 20
            print(f"| {card:<3} | {name:<16} | OK     | {memory:<11} |")
