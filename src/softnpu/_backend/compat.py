"""One name for each thing that differs between torch versions. Only this module tests them."""

from typing import Any

import torch

from softnpu._install.versions import release_of, series_of

OLDEST_TORCH = "2.7.1"
SERIES = series_of(torch.__version__)

# A dict of strings that has no effect on our graphs, but for being hashed into their key.
INDUCTOR_CACHE_KEY_SETTING = (
    "unsafe_marked_cacheable_functions" if SERIES >= (2, 8) else "aot_inductor.metadata"
)

# Whether fake tensors know the strides of a plug-in's attention, and its backward pass at all.
INFERS_FUSED_ATTENTION = SERIES >= (2, 12)

# Whether `torch.save` finds the metadata that a plug-in registers for its tensors.
SHARES_TENSOR_METADATA = SERIES >= (2, 9)

# Whether `split_group` serves other devices than CUDA.
SPLITS_ANY_GROUP = SERIES >= (2, 12)

# Whether Inductor's transposing loops are right for atomic additions. Otherwise they step through
# a tile's rows twice as fast, and write outside the tensor.
TILES_SCATTERED_SUMS = SERIES >= (2, 14)

# Where `context_parallel` keeps its ring, and the name of its table of operators.
if SERIES >= (2, 10):
    RING_ATTENTION_MODULE = "torch.distributed.tensor.experimental._context_parallel._attention"
    RING_ATTENTION_HANDLERS = "custom_ops"
else:
    RING_ATTENTION_MODULE = "torch.distributed.tensor.experimental._attention"
    RING_ATTENTION_HANDLERS = "customized_ops"


def is_supported() -> bool:
    """Whether this source can serve the torch in use."""
    return torch.torch_version.TorchVersion(release_of(torch.__version__)) >= OLDEST_TORCH


def compile_region(backend: Any) -> dict[str, Any]:
    """The arguments of `compile_fx` that carry the name given to torch.compile."""
    return {"compile_region_name": backend.name} if hasattr(backend, "name") else {}


def ring_of(mesh: Any) -> Any:
    """The first argument of ring attention, for this device mesh."""
    return mesh.get_group() if SERIES >= (2, 9) else mesh
