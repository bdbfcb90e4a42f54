"""transformers' Trainer on a Qwen3 in bf16, with all its weights and with a LoRA."""

import accelerate
import peft
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from tests.clients.jobs import SIZES, counting, language_model
from tests.clients.observe import ATTENTION, assert_ran, observe

STEPS = 40
LENGTH = 24


def pad(rows, side="right"):
    tokens = pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def collate(examples):
    batch = pad([example["input_ids"] for example in examples])
    return batch | {"labels": batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)}


def with_lora(model, dropout):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=16,
        lora_alpha=32,
        lora_dropout=dropout,
        target_modules=["q_proj", "v_proj", "up_proj", "down_proj", "lm_head"],
    )
    return peft.get_peft_model(model, config)


def train(device, folder, *, padded=True, lora=False, dropout=0.0, resume=None, **options):
    """Returns the trainer, and each step's loss."""
    # accelerate chooses one device for the process, unless it is told to forget.
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    arguments = transformers.TrainingArguments(
        output_dir=folder,
        use_cpu=device == "cpu",
        bf16=True,
        max_steps=STEPS,
        save_steps=STEPS // 2,
        logging_steps=1,
        per_device_train_batch_size=8,
        learning_rate=5e-3,
        disable_tqdm=True,
        **options,
    )
    model = language_model(device, transformers.Qwen3Config(**SIZES, attention_dropout=dropout))
    trainer = transformers.Trainer(
        with_lora(model, dropout) if lora else model,
        arguments,
        data_collator=collate,
        train_dataset=[
            {"input_ids": counting(start, LENGTH - padded * (start % 13))} for start in range(96)
        ],
    )
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.model.device.type == device
    return trainer, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def generate(model, padded):
    prompts = pad([counting(5, 8), counting(40, 8 - 3 * padded)], side="left")
    prompts = {name: value.to(model.device) for name, value in prompts.items()}
    return model.eval().generate(**prompts, max_new_tokens=8, do_sample=False)[:, 8:].tolist()


def load(folder, lora):
    options = {"dtype": torch.bfloat16, "attn_implementation": "flash_attention_2"}
    if lora:
        language_model("cpu").save_pretrained(folder / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "base" if lora else folder, device_map="npu", **options
    )
    return peft.PeftModel.from_pretrained(model, folder) if lora else model


each_tuning = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])


@each_tuning
@pytest.mark.parametrize("padded", [False, True], ids=["unpadded", "padded"])
def test_trains_saves_and_generates_like_the_cpu(tmp_path, padded, lora):
    reference, expected = train("cpu", tmp_path / "cpu", padded=padded, lora=lora)
    with observe() as seen:
        trainer, losses = train("npu", tmp_path / "npu", padded=padded, lora=lora)
    assert_ran(seen, ATTENTION)
    assert seen["fused"]["npu_fusion_attention"] == STEPS * SIZES["num_hidden_layers"]
    assert losses == pytest.approx(expected, rel=0.02)
    assert losses[-1] < losses[0] / 2

    trainer.save_model(tmp_path / "saved")
    with observe() as seen:
        tokens = generate(load(tmp_path / "saved", lora), padded)
    assert_ran(seen, ATTENTION)
    assert tokens == generate(reference.model, padded)
    assert tokens[0] == counting(13, 8).tolist()


@each_tuning
@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_torch_npu_fused"])
def test_resuming_reproduces_the_uninterrupted_run(tmp_path, optim, lora):
    # With dropout, this holds only if the device's generator is restored too.
    options = {"lora": lora, "dropout": 0.1, "optim": optim}
    whole, expected = train("npu", tmp_path / "whole", **options)
    halfway = tmp_path / "whole" / f"checkpoint-{STEPS // 2}"
    with observe() as seen:
        resumed, losses = train("npu", tmp_path / "resumed", resume=str(halfway), **options)
    assert_ran(seen, ATTENTION)
    assert seen["fused"]["npu_fusion_attention"] == STEPS // 2 * SIZES["num_hidden_layers"]
    assert losses == expected
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
