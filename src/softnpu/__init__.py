"""softnpu: a drop-in torch_npu that needs no Ascend chip.

Importing this package does not import torch, because torch imports it while starting.
"""

__version__ = "0.1.0"
