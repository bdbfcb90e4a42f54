"""The loss and the update of a training step, against PyTorch's own on the CPU."""

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks.harness import Case, Group, random_tensor, with_gradients


def cross_entropy_case(rows, classes):
    def build(device, dtype):
        logits = random_tensor((rows, classes), device, dtype, requires_grad=True)
        target = torch.randint(classes, (rows,)).to(device)

        def losses(x):
            if device == "cpu":
                return [F.cross_entropy(x, target, reduction="none")]
            return torch_npu.npu_cross_entropy_loss(x, target, reduction="none")[:1]

        return with_gradients(losses, [logits])

    return Case(f"{rows} x {classes:,}", build)


def adam_w_case(count, shape):
    def build(device, dtype):
        params = [random_tensor(shape, device, dtype) for _ in range(count)]
        for param in params:
            param.grad = random_tensor(shape, device, dtype)
        kind = torch.optim.AdamW if device == "cpu" else torch_npu.optim.NpuFusedAdamW
        # fp16 cannot hold the square of a small gradient, and the usual eps would not cover for it.
        optimizer = kind(params, lr=0.1, eps=1e-3)

        def step():
            optimizer.step()
            return params

        return step

    return Case(f"{count} of {' x '.join(map(str, shape))}", build)


CROSS_ENTROPY = [
    cross_entropy_case(4096, 1000),
    cross_entropy_case(512, 32_000),
    cross_entropy_case(67, 151_936),
]
ADAM_W = [adam_w_case(100, (768,)), adam_w_case(24, (512, 512)), adam_w_case(1, (4099, 2048))]
GROUPS = [
    Group("cross_entropy", "Cross entropy", CROSS_ENTROPY),
    Group("adamw", "AdamW update", ADAM_W),
]
