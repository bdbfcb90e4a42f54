"""The table of chips, and what the device makes of each row."""

import pytest
import torch

import softnpu
from softnpu import chips
from tests.support import run_python


def test_no_two_chips_share_a_name_or_a_version():
    names = [name for chip in chips.CHIPS for name in (chip.name, *chip.aliases)]
    assert len(set(names)) == len(names)
    assert len({chip.soc_version for chip in chips.CHIPS}) == len(chips.CHIPS)


@pytest.mark.parametrize(
    ("name", "full_name"),
    [
        ("a2", "Ascend910B3"),
        ("910B", "Ascend910B3"),
        ("Ascend910B", "Ascend910B"),
        ("910b4", "Ascend910B4"),
        ("910C", "Ascend910_9391"),
    ],
)
def test_names(name, full_name):
    assert chips.named(name).name == full_name


def test_a_family_s_name_stands_for_one_of_its_chips():
    for family in {chip.family for chip in chips.CHIPS}:
        assert chips.named(family.name).family == family


def test_an_unknown_name_gets_the_known_ones():
    with pytest.raises(ValueError, match=r"unknown chip 'Z9'.*Ascend910B3, Ascend910B4"):
        chips.named("Z9")


@pytest.mark.parametrize("chip", chips.CHIPS, ids=lambda chip: chip.name)
def test_the_device_presents_each_row(chip):
    with softnpu.check(chip.name) as report:
        assert torch.npu.get_device_name() == chip.name
        assert torch.npu.get_soc_version() == chip.soc_version
        assert torch.npu.is_bf16_supported() == chip.family.has_bfloat16
    assert report.to_json()["memory_bytes"] == chip.memory_bytes


def test_the_table_needs_no_torch_and_the_device_takes_a_new_row():
    run_python("""
        import os, sys
        from softnpu import chips
        assert not {"torch", "softnpu._C"} & sys.modules.keys()

        family = chips.Family("Z", has_bfloat16=True, allows_internal_formats=True)
        chips.CHIPS += (chips.Chip("AscendZ", 999, family, 0.25),)
        import torch
        assert not torch.npu.config.allow_internal_format
        os.environ["SOFTNPU_CHIP"] = "AscendZ"
        assert torch.npu.get_soc_version() == 999 and torch.npu.config.allow_internal_format
        assert torch.npu.get_device_properties().total_memory == 256 << 20
    """)
