"""The grouped and the int8 product, each beside a dense product of equal work on npu."""

import torch

import torch_npu
from benchmarks.harness import (
    DTYPES,
    check_results,
    random_tensor,
    time_alternately,
    with_gradients,
)

# Of each expert, in 32nds of the tokens.
LOADS = [9, 0, 5, 1, 7, 4, 0, 6]
GROUPED_SHAPES = [(2048, 512, 512), (2048, 1024, 1024), (4096, 512, 1024), (4096, 1024, 1024)]
INT8_SHAPES = [(1, 1024, 1024), (1, 4096, 4096), (4, 4096, 4096), (16, 4096, 4096), (1024,) * 3]


def compare_grouped(tokens, k, n, dtype):
    """Seconds for the dense product and the grouped one, forward and backward."""
    # The odd sizes keep the groups from filling whole tiles.
    sizes = [load and load * tokens // 32 - 3 for load in LOADS]
    sizes[0] += tokens - sum(sizes)
    ends = torch.tensor(sizes).cumsum(0).npu()
    x, weight, experts = (
        random_tensor(shape, "npu", dtype, requires_grad=True)
        for shape in [(tokens, k), (k, n), (len(sizes), k, n)]
    )

    def grouped(x, experts):
        return torch_npu.npu_grouped_matmul(
            [x], [experts], group_list=ends, split_item=2, group_type=0
        )

    with torch.no_grad():
        parts = [a.float() @ b.float() for a, b in zip(x.split(sizes), experts, strict=True)]
        check_results("grouped matmul", grouped(x, experts), [torch.cat(parts).cpu()], dtype)
    dense = with_gradients(lambda x, weight: [x @ weight], [x, weight])
    return time_alternately([dense, with_gradients(grouped, [x, experts])])


def compare_int8(m, k, n, transposed):
    """Seconds for the fp32 product and the int8 one."""
    x = torch.randint(-128, 128, (m, k), dtype=torch.int8).npu()
    weight = torch.randint(-128, 128, (n, k) if transposed else (k, n), dtype=torch.int8).npu()
    weight = weight.T if transposed else weight
    scale, token_scale = torch.rand(n).npu(), torch.rand(m).npu()
    wide_x, wide_weight = x.float(), weight.float()

    def quantized():
        return torch_npu.npu_quant_matmul(
            x, weight, scale, pertoken_scale=token_scale, output_dtype=torch.bfloat16
        )

    expected = wide_x @ wide_weight * scale * token_scale[:, None]
    check_results("int8 matmul", [quantized()], [expected.cpu()], torch.bfloat16)
    return time_alternately([lambda: wide_x @ wide_weight, quantized])


def print_row(label, dense, fused):
    print(
        f"| {label} | {dense * 1e3:.3g} ms | {fused * 1e3:.3g} ms | {dense / fused:.2f}x |",
        flush=True,
    )


def report():
    print("\nGrouped matmul of 8 uneven experts, forward and backward\n")
    print("| Case | Dense | Grouped | Ratio |\n|---|---|---|---|")
    for name, dtype in DTYPES.items():
        for tokens, k, n in GROUPED_SHAPES:
            print_row(f"{name}, {tokens} x {k} x {n}", *compare_grouped(tokens, k, n, dtype))
    print("\nint8 matmul, scaled to bf16\n")
    print("| Case | fp32 | int8 | Ratio |\n|---|---|---|---|")
    for transposed in (False, True):
        for m, k, n in INT8_SHAPES:
            label = f"{m} x {k} x {n}" + (", transposed weight" if transposed else "")
            print_row(label, *compare_int8(m, k, n, transposed))
