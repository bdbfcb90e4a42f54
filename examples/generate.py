"""Continues a prompt with a pretrained language model, which transformers downloads."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--device", default="npu")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, device_map=args.device)
inputs = tokenizer(args.prompt, return_tensors="pt").to(model.device)
tokens = model.generate(**inputs, max_new_tokens=30, do_sample=False)
print(tokenizer.decode(tokens[0]))
