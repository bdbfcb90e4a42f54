"""Tokens a second of `vllm serve` on the device, and of transformers' `generate` on the CPU.

Activate .venv/vllm, the environment of `make serving`, and run: python -m benchmarks.serving
"""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers

from tests.serving.server import MODEL, running_server

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 32, 64, 3
BATCHES = (1, 8)


def rate(generate, batch):
    """The median of some rounds, after one to warm up. Prompts differ, so no prefix is cached."""
    rates = []
    for _ in range(1 + ROUNDS):
        prompts = torch.randint(100, 10_000, [batch, PROMPT_TOKENS])
        start = time.perf_counter()
        generate(prompts)
        rates.append(batch * NEW_TOKENS / (time.perf_counter() - start))
    return statistics.median(rates[1:])


def rates_of_the_server():
    with (
        tempfile.TemporaryDirectory() as folder,
        running_server(Path(folder)) as client,
        ThreadPoolExecutor(max(BATCHES)) as pool,
    ):

        def complete(prompt):
            answer = client.completions.create(
                model=MODEL,
                prompt=prompt,
                max_tokens=NEW_TOKENS,
                temperature=0,
                extra_body={"ignore_eos": True},
            )
            assert answer.usage.completion_tokens == NEW_TOKENS

        return [
            rate(lambda prompts: list(pool.map(complete, prompts.tolist())), it) for it in BATCHES
        ]


def rates_of_transformers(dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    return [
        rate(lambda ids: model.generate(ids, attention_mask=torch.ones_like(ids), **options), it)
        for it in BATCHES
    ]


if __name__ == "__main__":
    rows = {"vllm serve, npu, fp16": rates_of_the_server()}
    for name, dtype in {
        "fp32": torch.float32,
        "bf16": torch.bfloat16,
        "fp16": torch.float16,
    }.items():
        rows[f"generate, cpu, {name}"] = rates_of_transformers(dtype)
    print("| Tokens a second | 1 request | 8 requests |\n|---|---|---|")
    for label, rates in rows.items():
        print(f"| {label} | {' | '.join(f'{it:.0f}' for it in rates)} |")
