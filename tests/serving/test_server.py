"""`vllm serve` with a real model, in its default mode."""

from concurrent.futures import ThreadPoolExecutor

import torch
import transformers

from tests.serving.engine import assert_no_other_error, checked, greedy_tokens
from tests.serving.server import MODEL, running_server

QUESTIONS = [
    "What is the capital of France?",
    "Write a line about rain.",
    "Count to ten.",
    "Why is the sky blue?",
]


def test_chat_answers_are_those_of_transformers(tmp_path):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with (
        running_server(tmp_path, launcher=checked(tmp_path)) as client,
        ThreadPoolExecutor() as pool,
    ):

        def ask(chat):
            extras = {"return_token_ids": True, "ignore_eos": True}
            answer = client.chat.completions.create(
                model=MODEL, messages=chat, temperature=0, max_tokens=16, extra_body=extras
            )
            return answer.choices[0].token_ids

        answers = list(pool.map(ask, chats))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float16)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert answers == [greedy_tokens(model, prompt, 16) for prompt in prompts]
    assert_no_other_error(tmp_path)
