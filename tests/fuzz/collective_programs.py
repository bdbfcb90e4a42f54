"""One rank of random programs of collectives: `collective_programs.py STORE RANKS SEED COUNT`.

The reference is plain Gloo on the CPU, with each call blocking and each callback run in its place.
All tensors have one size, so that two calls which change places give wrong values and no error.
"""

import os
import random
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from tests import torch_features

KINDS = [
    "all_reduce",
    "all_reduce",
    "broadcast",
    "reduce",
    "all_gather",
    "all_gather_single",
    "reduce_scatter_single",
    "all_to_all_single",
    "gather",
    "scatter",
    "barrier",
]
MODES = ["blocking", "wait", "future", "callback", "chain", "synchronize", "messages"]
OPS = [dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.MIN]


class Run:
    def __init__(self, seed, groups, device):
        self.choices, self.groups, self.device = random.Random(seed), groups, device
        self.is_reference = device == "cpu"
        self.own = random.Random(f"{seed} {dist.get_rank()}")
        self.size = self.choices.choice([1, 5, 3000])
        self.dtype = self.choices.choice([torch.float32, torch.bfloat16, torch.int64, torch.int8])
        self.results, self.waits, self.unawaited = [], [], []

    def tensor(self, rows=1):
        """Of small whole numbers, whose sums are exact, and sometimes with gaps."""
        generator = torch.Generator().manual_seed(self.own.getrandbits(32))
        values = torch.randint(-9, 10, (rows * self.size, 2), generator=generator)
        has_gaps = self.own.random() < 0.2 and not self.is_reference
        column = values.to(self.device, self.dtype)[:, 0]
        self.results.append(column if has_gaps else column.contiguous())
        return self.results[-1]

    def collective(self, ranks, group):
        """Returns a function from `async_op` to the call's handle."""
        kind, root, op = (self.choices.choice(it) for it in (KINDS, ranks, OPS))
        is_root, count = root == dist.get_rank(), len(ranks)
        x, whole, other = self.tensor(), self.tensor(count), self.tensor(count)
        parts = list(whole.chunk(count))
        if kind == "reduce" and not is_root:
            x = x.clone()  # Gloo leaves partial sums there
        if kind == "reduce_scatter_single" and not torch_features.GLOO_REDUCTIONS.is_there:
            op = dist.ReduceOp.SUM
        arguments = {
            "all_reduce": (x, op),
            "broadcast": (x, root),
            "reduce": (x, root, op),
            "all_gather": (parts, x),
            "all_gather_single": (whole, x),
            "reduce_scatter_single": (x, whole, op),
            "all_to_all_single": (other, whole),
            "gather": (x, parts if is_root else None, root),
            "scatter": (x, parts if is_root else None, root),
            "barrier": (),
        }[kind]
        collective = getattr(torch_features, kind, None) or getattr(dist, kind)
        return lambda async_op: collective(*arguments, group=group, async_op=async_op)

    def pass_round(self, ranks, group):
        place = ranks.index(dist.get_rank())
        calls = [
            dist.P2POp(dist.isend, self.tensor(), ranks[(place + 1) % len(ranks)], group),
            dist.P2POp(dist.irecv, self.tensor(), ranks[place - 1], group),
        ]
        self.waits += dist.batch_isend_irecv(calls)

    def step(self):
        ranks, group = self.choices.choice(self.groups)
        mode = self.choices.choice(MODES)
        first, second, third = (self.collective(ranks, group) for _ in range(3))
        pause = self.own.choice([0, 0, 0, 0.002])
        if dist.get_rank() not in ranks:
            return
        if mode == "messages":
            self.pass_round(ranks, group)
        elif self.is_reference or mode == "blocking":
            for call in [first, second, third][: {"callback": 3, "chain": 3}.get(mode, 1)]:
                call(False)
        else:
            time.sleep(pause)
            self.start(mode, first(True), second, third)

    def start(self, mode, work, second, third):
        if mode == "wait":
            self.waits.append(work)
        elif mode == "future":
            self.waits.append(work.get_future())
        elif mode == "synchronize":
            self.unawaited.append(work)
        elif mode == "callback":
            future = work.get_future()
            self.waits += [second(True), future.then(lambda _: third(False))]
        else:
            future = work.get_future().then(lambda _: second(True).get_future().wait())
            self.waits.append(future.then(lambda done: (done.wait(), third(False))))

    def outcome(self):
        for _ in range(self.choices.randint(1, 12)):
            self.step()
        random.shuffle(self.waits)
        for handle in self.waits:
            handle.wait()
        if self.unawaited:
            torch.npu.synchronize()
        return [result.cpu() for result in self.results]


def main(store, size, first_seed, count):
    rank = next((it for it in range(1, size) if os.fork() == 0), 0)
    torch.set_num_threads(1)
    timeout = timedelta(seconds=60)
    dist.init_process_group("hccl", f"file://{store}", timeout, size, rank)
    members = [list(range(size)), list(range(size)), [0, size - 1], list(range(size))[-3:]]
    groups = {
        device: [(ranks, dist.new_group(ranks, timeout, backend)) for ranks in members]
        for device, backend in [("npu", "hccl"), ("cpu", "gloo")]
    }
    for seed in range(first_seed * count, (first_seed + 1) * count):
        actual, expected = (Run(seed, own, device).outcome() for device, own in groups.items())
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=f"program {seed} differs")
    dist.barrier()
    dist.destroy_process_group()
    os.write(1, f"rank {rank} agrees\n".encode())


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
