"""Train a character-level GRU language model on `npu`, and time it beside `cpu`."""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import charset_normalizer
import torch
from torch import nn
from tqdm import tqdm

import torch_npu  # noqa: F401

BATCH, CONTEXT, WIDTH = 32, 64, 192


class CharModel(nn.Module):
    def __init__(self, alphabet_size):
        super().__init__()
        self.embed = nn.Embedding(alphabet_size, 64)
        self.gru = nn.GRU(64, WIDTH)
        self.head = nn.Linear(WIDTH, alphabet_size)

    def forward(self, characters, state=None):
        features, state = self.gru(self.embed(characters), state)
        return self.head(features), state


class Trainer:
    def __init__(self, text, alphabet_size, device):
        torch.manual_seed(0)
        self.windows = text.to(device).unfold(0, CONTEXT + 1, 1)
        self.model = CharModel(alphabet_size).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-3)

    def step(self):
        batch = self.windows[torch.randint(len(self.windows), (BATCH,))].t()
        logits, _ = self.model(batch[:-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[1:].flatten())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def read_text(path):
    """UTF-8, UTF-16 or UTF-32, with any line endings."""
    # Older code pages are left out: a wrong guess among them would change letters silently.
    decoded = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "utf_32"]).best()
    if decoded is None:
        raise ValueError("it is not Unicode text; save the file as UTF-8")
    text = str(decoded)
    if "\0" in text:
        raise ValueError("it holds NUL bytes; save the file as UTF-8")
    if len(text) <= 2 * CONTEXT:
        raise ValueError(f"it has {len(text)} characters, and needs more than {2 * CONTEXT}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def train(trainer, steps, seconds):
    deadline = time.monotonic() + seconds
    with tqdm(total=steps, desc="training on npu") as progress:
        for step in range(steps):
            loss = trainer.step()
            progress.update()
            last = step + 1 == steps or time.monotonic() > deadline
            if step % 100 == 0 or last:
                progress.write(f"step {step:4}  loss {loss:.3f}")
            if last:
                break


@torch.no_grad()
def sample(model, first, length):
    character, state = first.view(1, 1).npu(), None
    for _ in range(length):
        logits, state = model(character, state)
        character = (logits[0] / 0.7).softmax(-1).multinomial(1)
        yield character.item()


def characters_per_second(trainer, seconds=2):
    trainer.step()
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        trainer.step()
        steps += 1
    return steps * BATCH * CONTEXT / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seconds", type=float, default=35, help="stop training after this long")
    args = parser.parse_args()
    try:
        text = read_text(args.text) if args.text else "\n".join(topics.values())
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {args.text}: {error}")

    alphabet = sorted(set(text))
    codes = {character: code for code, character in enumerate(alphabet)}
    encoded = torch.tensor([codes[character] for character in text])
    print(f"{len(text):,} characters, {len(alphabet)} distinct, on {torch.npu.get_device_name()}")

    trainer = Trainer(encoded, len(alphabet), "npu")
    train(trainer, args.steps, args.seconds)
    print(
        "\nSample:\n" + "".join(alphabet[code] for code in sample(trainer.model, encoded[0], 400))
    )

    npu = characters_per_second(trainer)
    cpu = characters_per_second(Trainer(encoded, len(alphabet), "cpu"))
    print(f"\nCharacters a second: npu {npu:,.0f}, cpu {cpu:,.0f} ({npu / cpu:.1f}x)")


if __name__ == "__main__":
    main()
