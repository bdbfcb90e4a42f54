"""The names of upstream's extension module that code outside it calls."""

from torch_npu.npu._options import _values


def _npu_getOption(name: str) -> bytes | None:
    """What `torch.npu.set_option` was last given for `name`, if anything."""
    return _values[name].encode() if name in _values else None
