"""Shows that a recurrent layer's time and memory grow linearly with the sequence's length."""

import itertools

import torch
from torch import nn

from benchmarks.harness import time_alternately

BATCH, SIZE = 16, 128
LENGTHS = (100, 1000, 2000)


def training_step(kind, length, packed):
    module = kind(SIZE, SIZE).npu()
    sequence = torch.randn(length, BATCH, SIZE, device="npu")
    if packed:
        lengths = torch.linspace(length, length // 2, BATCH).long()
        sequence = nn.utils.rnn.pack_padded_sequence(sequence, lengths)

    def step():
        output, _ = module(sequence)
        torch.autograd.grad((output.data if packed else output).sum(), module.parameters())

    return step


def peak_bytes(step):
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    step()
    return torch.accelerator.max_memory_allocated() - before


def report():
    print(f"\nTime and peak memory for each step, batch {BATCH}, hidden {SIZE}\n")
    print("| Layer | " + " | ".join(f"{length} steps" for length in LENGTHS) + " |")
    print("|---" * (len(LENGTHS) + 1) + "|")
    for kind, packed in itertools.product((nn.GRU, nn.LSTM), (False, True)):
        steps = [training_step(kind, length, packed) for length in LENGTHS]
        cells = [
            f"{seconds / length * 1e6:.0f} us, {peak_bytes(step) / length / 1024:.0f} KiB"
            for step, seconds, length in zip(steps, time_alternately(steps), LENGTHS, strict=True)
        ]
        print(f"| {kind.__name__}{', packed' * packed} | {' | '.join(cells)} |")
