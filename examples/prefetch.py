"""A prefetcher with a fault, for `softnpu check examples/prefetch.py` to find.

It gives the right numbers here, and now and then the wrong ones on the chip. To fix it, call
`torch.npu.current_stream().wait_stream(side)` before the batch is used.
"""

import torch

model = torch.nn.Linear(256, 10).npu()
side = torch.npu.Stream()

for _ in range(3):
    pinned = torch.randn(64, 256).pin_memory()
    with torch.npu.stream(side):
        batch = pinned.to("npu", non_blocking=True)
    loss = model(batch).square().mean()
    loss.item()
