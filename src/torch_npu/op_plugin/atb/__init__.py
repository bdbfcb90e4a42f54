"""Ascend's transformer library. Its operators are in `torch.ops.atb`."""
