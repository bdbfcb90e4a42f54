"""Writes a tiny Llama, its tokenizer and a data set for LLaMA-Factory to the given folder."""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

folder = Path(sys.argv[1])
words = ["<pad>", "<end>", *map(str, range(62))]
tokenizer = tokenizers.Tokenizer(
    tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>")
)
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>"
).save_pretrained(folder / "model")

torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=len(words),
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)
transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")

examples = [
    {
        "instruction": " ".join(words[at : at + 4]),
        "input": "",
        "output": " ".join(words[at + 4 : at + 12 + at % 5]),
    }
    for at in range(2, 46)
]
(folder / "counting.json").write_text(json.dumps(examples))
(folder / "dataset_info.json").write_text(json.dumps({"counting": {"file_name": "counting.json"}}))
