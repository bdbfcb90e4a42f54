"""Trains a small timm ResNet under autocast, to tell ten patterns apart through noise."""

import argparse

import timm.optim
import torch
from torch.nn.functional import cross_entropy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="npu")
parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
args = parser.parse_args()
device, dtype = torch.device(args.device), getattr(torch, args.dtype)

torch.manual_seed(0)
model = timm.create_model("resnet10t", num_classes=10, channels=(16, 32, 64, 128)).to(device)
optimizer = timm.optim.create_optimizer_v2(model, "sgd", lr=0.02)
scaler = torch.amp.GradScaler(device.type, init_scale=1024, enabled=dtype == torch.float16)
patterns = torch.randn(10, 3, 32, 32)

for step in range(20):
    labels = torch.randint(10, (32,))
    images = patterns[labels] + 0.5 * torch.randn(32, 3, 32, 32)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        logits = model(images.to(device))
        loss = cross_entropy(logits, labels.to(device))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step:2}  loss {loss.item():.4f}  in {logits.dtype}")
