"""Breaks the checker's rules. Stored reports name its lines, so add new ones only at the end."""

import torch

x = torch.ones(4, 4).npu()
x.double()
x.double()  # softnpu: ignore[float64-cast]
torch.fmax(x, x)
torch.fmin(x, x)
deep = x.view([2] * 4 + [1] * 5)
deep + deep
deep.exp()
x.view(1, 4, 2, 2).contiguous(memory_format=torch.channels_last)
with torch.npu.stream(torch.npu.Stream()):
    y = torch.zeros(4, device="npu")
y.sum()
torch.npu.synchronize()
x.to("cpu", non_blocking=True).sum()
torch.empty(1 << 20, device="npu")
