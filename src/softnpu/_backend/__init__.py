"""The device and all that joins it to PyTorch: `torch.npu`, patches, Dynamo and Inductor.

Importing this package does not import torch. Call `load` before importing any module in it.
"""


def load() -> None:
    """Register the device `npu`, unless that is done. Raises ImportError if it cannot work here."""
    # Apart and first, because torch's autoload calls this function again, and must finish the job.
    import torch  # noqa: F401

    import softnpu._backend.registration  # noqa: F401
