"""What gated delta layers call. A prompt goes to torch_npu's own operator instead."""

from typing import NoReturn

from softnpu._stand_ins.causal_conv import causal_conv1d_fn, causal_conv1d_update
from softnpu._stand_ins.gated_delta import recurrent_gated_delta_rule

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_kda_fwd",
    "recurrent_gated_delta_rule",
    "recurrent_kda",
]


def chunk_kda_fwd(*arguments: object, **options: object) -> NoReturn:
    """Raises NotImplementedError. vllm-ascend imports the name for every model."""
    raise NotImplementedError("softnpu's stand-in for fla_npu does not have Kimi's delta attention")


recurrent_kda = chunk_kda_fwd
