"""The part of `transfer_to_npu` that waits for Triton.

NVIDIA's driver is active whenever `torch.cuda.is_available()`, and the device's gives way to it.
"""

from triton.backends.nvidia.driver import CudaDriver

CudaDriver.is_active = staticmethod(lambda: False)
