"""npu_fusion_attention beside scaled_dot_product_attention, and paged decoding beside memory."""

import statistics

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks import harness
from benchmarks.harness import DTYPES, Case, random_tensor

# Batch, heads, key heads, length, width, causal.
TRAINING = [
    (4, 8, 8, 256, 64, True),
    (2, 3, 3, 333, 40, False),
    (2, 8, 2, 512, 64, True),
    (1, 4, 4, 1025, 128, False),
    (1, 4, 4, 2048, 64, True),
]
# Sequences, their length, heads, key heads, width, tokens in a block. No cache fits in the L3.
DECODING = [
    (16, 4096, 32, 8, 128, 128),
    (8, 2001, 32, 32, 128, 128),
    (64, 3001, 14, 2, 128, 128),
    (48, 1500, 16, 8, 64, 16),
    (1, 65536, 16, 8, 128, 128),
]


def time_ratio(batch, heads, key_heads, length, width, causal, dtype):
    """Forward plus backward in layout BSND, with the mask that transformers passes."""
    mask = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1) if causal else None
    options = {"atten_mask": mask, "sparse_mode": 3 * causal, "scale": width**-0.5}

    def fused(*operands):
        return torch_npu.npu_fusion_attention(*operands, heads, "BSND", **options)[:1]

    def standard(*operands):
        by_head = (x.transpose(1, 2) for x in operands)
        out = F.scaled_dot_product_attention(*by_head, is_causal=causal, enable_gqa=True)
        return [out.transpose(1, 2)]

    def build(function):
        torch.manual_seed(0)
        shapes = [(batch, length, count, width) for count in (heads, key_heads, key_heads)]
        return harness.with_gradients(
            function, [random_tensor(s, "npu", dtype, True) for s in shapes]
        )

    steps = [build(fused), build(standard)]
    harness.check_results("npu_fusion_attention", steps[0](), [x.cpu() for x in steps[1]()], dtype)
    ours, reference = harness.time_alternately(steps, rounds=21)
    return ours / reference


def share_of_bandwidth(limits, sequences, length, heads, key_heads, width, block, dtype):
    blocks = -(-length // block)
    shape = (sequences * blocks, block, key_heads, width)
    keys, values = (torch.empty(shape, device="npu", dtype=dtype).uniform_(-1, 1) for _ in range(2))
    table = torch.randperm(sequences * blocks).view(sequences, blocks).int().npu()
    query = random_tensor((sequences, heads, width), "npu", dtype)
    out, lengths = torch.empty_like(query), torch.full((sequences,), length, dtype=torch.int32)

    def step():
        torch_npu._npu_paged_attention(
            query, keys, values, key_heads, heads, width**-0.5, table, lengths, out
        )

    step()
    own = (x[table[0]].flatten(0, 1)[:length].transpose(0, 1).cpu().float() for x in (keys, values))
    expected = F.scaled_dot_product_attention(
        query[0, :, None].cpu().float(), *own, enable_gqa=True
    )
    harness.check_results("_npu_paged_attention", [out[0, :, None]], [expected], dtype)
    case = Case("", None, elements_read=2 * sequences * length * key_heads * width)
    return limits.share(case, dtype, *harness.time_alternately([step, limits.probe_for(case)]))


def print_table(title, rows, measure, form):
    print(f"\n{title}\n\n| Case | {' | '.join(DTYPES)} |\n|---|---|---|---|")
    columns = []
    for label, shape in rows:
        columns.append([measure(*shape, dtype) for dtype in DTYPES.values()])
        print(f"| {label} | {' | '.join(map(form, columns[-1]))} |", flush=True)
    means = map(statistics.geometric_mean, zip(*columns, strict=True))
    print(f"| geometric mean | {' | '.join(map(form, means))} |")


def report_training():
    label = "{} x {} heads on {} x {} x {}".format
    print_table(
        "Time of npu_fusion_attention over scaled_dot_product_attention on npu",
        [(label(*shape) + ", causal" * shape[-1], shape) for shape in TRAINING],
        time_ratio,
        "{:.2f}".format,
    )


def report_decoding():
    label, limits = "{} x {} tokens, {} heads on {} x {}, blocks of {}".format, harness.Limits()
    print_table(
        "Paged decoding, as a share of memory bandwidth",
        [(label(*shape), (limits, *shape)) for shape in DECODING],
        share_of_bandwidth,
        "{:.0%}".format,
    )
