"""The hook by which clients make sure that `torch.ops.atb` is filled."""


def _register_atb_extensions() -> None:
    """Upstream loads a library of its own here. Ours are registered with the device."""
