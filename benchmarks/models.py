"""Whole training steps, with default AdamW."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.harness import Case, Group

VOCABULARY = 4000


class LlamaLayer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.RMSNorm(width, eps=1e-5) for _ in range(2))
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.gate, self.up = (nn.Linear(width, width * 8 // 3, bias=False) for _ in range(2))
        self.down = nn.Linear(width * 8 // 3, width, bias=False)

    def forward(self, x):
        def split(features):
            return features.unflatten(-1, (self.heads, -1)).transpose(1, 2)

        def rotate(head):
            first, second = head.chunk(2, -1)
            return head * cos + torch.cat([-second, first], -1) * sin

        half = x.size(-1) // self.heads // 2
        positions, pairs = (torch.arange(n, device=x.device) for n in (x.size(1), half))
        angles = torch.outer(positions, 1e4 ** (-pairs / half)).repeat(1, 2)
        cos, sin = angles.cos().to(x), angles.sin().to(x)

        y = self.norms[0](x)
        query, key, value = (split(project(y)) for project in (self.query, self.key, self.value))
        attended = F.scaled_dot_product_attention(rotate(query), rotate(key), value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        y = self.norms[1](x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


def encoder_layer(width, heads):
    # Without dropout, so that the devices' results can be compared.
    return nn.TransformerEncoderLayer(width, heads, 4 * width, 0, "gelu", batch_first=True)


def step_case(name, layer, batch, length, width, depth, compiled=False):
    def build(device, dtype):
        layers = [layer(width, width // 64) for _ in range(depth)]
        model = nn.Sequential(
            nn.Embedding(VOCABULARY, width), *layers, nn.Linear(width, VOCABULARY)
        )
        model.to(device, dtype)
        # The default eps is 0 in fp16.
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4 if dtype == torch.half else 1e-8)
        tokens = torch.randint(VOCABULARY, (batch, length + 1)).to(device)

        def predict():
            logits = model(tokens[:, :-1])
            return logits, F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

        forward = torch.compile(predict, fullgraph=True) if compiled else predict

        def step():
            logits, loss = forward()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return [loss, logits, model[0].weight.grad]

        return step

    return Case(f"{name}, {batch} x {length} tokens, width {width}, {depth} layers", build)


STEPS = [
    step_case(name, layer, *sizes)
    for name, layer in [("encoder", encoder_layer), ("Llama", LlamaLayer)]
    for sizes in [(4, 33, 128, 2), (8, 128, 256, 4)]
]
GROUPS = [Group("step", "Training step", STEPS)]
