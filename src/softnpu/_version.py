"""softnpu's own version, and the release of torch_npu that it presents."""

__version__ = "0.2.0"
TORCH_NPU_VERSION = "2.13.0"
