"""One rank of a job, under a launcher: `data_parallel.py FOLDER METHOD...`.

Each rank takes its share of every batch, and saves what it saw and how the weights moved.
"""

import os
import sys

import torch
import torch.distributed as dist

from tests.clients.jobs import counting, language_model
from tests.clients.observe import observe

STEPS = 4
BATCH = 8
# With its usual epsilon, Adam would hide gradients that were summed instead of averaged.
ADAM = {"lr": 0.01, "eps": 0.01, "weight_decay": 0.1}


def batches(device, rank=0, ranks=1):
    for step in range(STEPS):
        rows = [counting(11 * (step * BATCH + row), 16) for row in range(rank, BATCH, ranks)]
        yield torch.stack(rows).to(device)


def adam(model):
    return torch.optim.AdamW(model.parameters(), **ADAM)


def train(model, share):
    optimizer = adam(model)
    for tokens in share:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def changes(weights):
    start = language_model("cpu").state_dict()
    return {name: weight.cpu() - start[name] for name, weight in weights.items()}


def with_ddp(model, share):
    train(torch.nn.parallel.DistributedDataParallel(model, device_ids=[model.device]), share)
    return model.state_dict()


def with_fsdp2(model, share):
    from torch.distributed.fsdp import fully_shard

    for module in (*model.model.layers, model):
        fully_shard(module)
    train(model, share)
    weight = model.lm_head.weight
    assert weight.to_local().numel() * dist.get_world_size() == weight.numel()
    return {name: weight.full_tensor() for name, weight in model.state_dict().items()}


def with_accelerate(model, share):
    import accelerate

    accelerator = accelerate.Accelerator()
    wrapped, optimizer = accelerator.prepare(model, adam(model))
    assert accelerator.distributed_type == accelerate.DistributedType.MULTI_NPU
    assert accelerator.mixed_precision == "fp16"
    scale = accelerator.scaler.get_scale()
    for step, tokens in enumerate(share):
        # One rank overflows once. All must skip that step, and halve the scale.
        for overflows in [True, False] if step == 1 else [False]:
            factor = 1e9 if overflows and accelerator.is_main_process else 1
            accelerator.backward(factor * wrapped(tokens, labels=tokens).loss)
            optimizer.step()
            assert optimizer.step_was_skipped == overflows
            optimizer.zero_grad()
    assert accelerator.scaler.get_scale() == scale / 2
    return model.state_dict()


def with_zero2(model, share):
    import deepspeed

    config = {
        "train_batch_size": BATCH,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 20_000},
        "optimizer": {"type": "AdamW", "params": ADAM},
        "gradient_clipping": 0,
    }
    engine, *_ = deepspeed.initialize(model=model, config=config)
    assert deepspeed.get_accelerator().device_name() == "npu"
    assert isinstance(engine.basic_optimizer, deepspeed.ops.adam.FusedAdam)
    assert engine.zero_optimization_partition_gradients()
    for tokens in share:
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
    return model.state_dict()


METHODS = {"ddp": with_ddp, "fsdp2": with_fsdp2, "accelerate": with_accelerate, "zero2": with_zero2}


def main(folder, *methods):
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("npu", int(os.environ["LOCAL_RANK"]))
    torch.npu.set_device(device)
    # accelerate and DeepSpeed choose a backend by themselves.
    if "ddp" in methods:
        dist.init_process_group("hccl")
    for method in methods:
        with observe() as seen:
            weights = METHODS[method](language_model(device), batches(device, rank, ranks))
        result = {
            "seen": seen,
            "backend": str(dist.get_backend()),
            "devices": {str(weight.device) for weight in weights.values()},
            "changes": changes(weights),
        }
        torch.save(result, f"{folder}/{method}-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
