"""Makes `npu` a device of PyTorch's. As a module's body, this runs once, whichever thread asks."""

import sys

import torch

from softnpu._backend.environment import load_compiled_module

load_compiled_module()

import softnpu._backend.npu as npu
import softnpu._backend.patches as patches

torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
# So that `import torch.npu.amp` finds the same module, and does not run its file again.
sys.modules.update({f"torch.npu.{name}": module for name, module in npu._SUBMODULES.items()})
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
patches.apply()
