"""Runs vLLM on the job in a JSON file, and writes each round's greedy tokens beside it."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

if __name__ == "__main__":
    file = Path(sys.argv[1])
    job = json.loads(file.read_text())
    engine = LLM(**job["engine"])
    greedy = SamplingParams(temperature=0, max_tokens=job["new_tokens"], ignore_eos=True)
    adapter = LoRARequest("adapter", 1, job["adapter"]) if job["adapter"] else None
    if job["image"]:
        from PIL import Image

        for prompts in job["rounds"]:
            prompts[0]["multi_modal_data"] = {"image": Image.open(job["image"])}
    rounds = [
        engine.generate(it, greedy, lora_request=adapter, use_tqdm=False) for it in job["rounds"]
    ]
    results = {
        "tokens": [[it.outputs[0].token_ids for it in outputs] for outputs in rounds],
        "cached": [it.num_cached_tokens for it in rounds[-1]],
        "counters": {it.name: it.value for it in engine.get_metrics() if hasattr(it, "value")},
    }
    file.with_name("results.json").write_text(json.dumps(results))
