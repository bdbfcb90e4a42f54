"""AdamW, whose weight decay shrinks the parameters directly."""

from torch.optim.optimizer import ParamsT

from torch_npu.optim.npu_fused_adam import _Adam

__all__ = ["NpuFusedAdamW"]


class NpuFusedAdamW(_Adam):
    """The arguments mean what they do in torch.optim.AdamW."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)

    def _decay(self, lr: float, weight_decay: float) -> dict[str, float]:
        return {"shrink": 1 - lr * weight_decay}
