import torch

import torch_npu
from tests.fuzz.draws import fuzzed
from tests.support import assert_rounded_once

VOLUME = 6_000_000


@fuzzed
def test_products(draw):
    batch = draw.choice([[], [], [draw.size(5)]])
    m, k, n = draw.sizes(
        1100, 8300, 2100, volume=VOLUME // sum(batch, 1), least=draw.choice([1, 1, 0])
    )
    m, n = min(m, 200_000 // max(k, 1)), min(n, 400_000 // max(k, 1), 200_000 // max(m, 1))
    factors = {"alpha": draw.choice([1, 1, -0.5, 0]), "beta": draw.choice([1, 1, 0.25, 0])}
    a, b = draw.floats(*batch, m, k), draw.floats(*batch, k, n)
    addend = draw.floats(*draw.choice([[*batch, m, n], [n], [m, 1], []]))
    terms = [max(m, k, n) ** 0.5]
    form = draw.choice(["add", "plain", "vector", "in place"])
    add = torch.baddbmm if batch else torch.addmm
    if form == "plain":
        draw.compare(torch.bmm if batch else torch.mm, a, b, terms=terms)
    elif form == "vector" and not batch and k > 0:
        operands = draw.floats(m), a, draw.floats(k)
        draw.compare(lambda *x: torch.addmv(*x, **factors), *operands, terms=terms)
    elif form == "in place":
        operands = addend.expand(*batch, m, n), a, b
        draw.compare_in_place(lambda *x: add(*x, **factors, out=x[0]), *operands, terms=terms)
    else:
        draw.compare(lambda *x: add(*x, **factors), addend, a, b, terms=[*terms, (m * n) ** 0.5])


@fuzzed
def test_grouped_products(draw):
    groups = draw.size(5)
    rows, depth, cols = draw.sizes(230, 1100, 200, volume=VOLUME // 4 // groups)
    counts = [draw.size(rows, 0) for _ in range(groups)]
    spare, is_cumulative = draw.choice([0, 0, 3]), draw.flag()
    listed = torch.tensor(counts).cumsum(0) if is_cumulative else torch.tensor(counts)
    options = {"group_list": listed.npu(), "group_list_type": 1 - is_cumulative, "split_item": 2}
    cuts_depth = draw.choice([False, False, True])
    total = sum(counts) + spare

    def fused(x, weight, bias=None):
        return torch_npu.npu_grouped_matmul(
            [x],
            [weight],
            bias=None if bias is None else [bias],
            group_type=2 * cuts_depth,
            **options,
        )

    def formula(x, weight, bias=(0,) * groups):
        if cuts_depth:
            pairs = zip(x.split([*counts, spare], 1), weight.split([*counts, spare]), strict=True)
            return torch.stack([a @ b for a, b in pairs][:-1])
        parts = zip(x.split([*counts, spare]), weight, bias, strict=False)
        return torch.cat([*(a @ b + c for a, b, c in parts), x.new_zeros(spare, cols)])

    if cuts_depth:
        operands = [draw.floats(min(depth, 200), total), draw.floats(total, cols)]
    else:
        operands = [draw.floats(total, depth), draw.floats(groups, depth, cols)]
        operands += [draw.floats(groups, cols)] * draw.flag()
    draw.compare(fused, *operands, formula=formula, terms=[max(rows, depth, cols) ** 0.5])


@fuzzed
def test_int8_products(draw):
    m, k, n = draw.sizes(1100, 2100, 300, volume=VOLUME)
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(m, k), (k, n)])
    scale, options = torch.rand(n) / 1000, {}
    exact = a.double() @ b.double()
    if draw.flag():
        bias = torch.randint(-9000, 9000, (n,), dtype=torch.int32)
        options["bias"], exact = draw.on_device(bias), exact + bias
    operands = [draw.on_device(x) for x in (a, b, scale)]
    if draw.flag():
        result = torch_npu.npu_quant_matmul(*operands, output_dtype=torch.int32, **options)
        assert torch.equal(result.cpu(), exact.int())
        return
    if draw.flag():
        token_scale = torch.rand(m)
        options["pertoken_scale"], exact = draw.on_device(token_scale), exact * token_scale[:, None]
    result = torch_npu.npu_quant_matmul(*operands, output_dtype=draw.dtype, **options)
    assert_rounded_once(result, exact * scale, draw.dtype)


@fuzzed
def test_mixing_rows(draw):
    tokens, choices, width = draw.sizes(140, 9, 1100, volume=100_000)
    rows = draw.choice([tokens * choices, draw.size(tokens * choices)])
    places = torch.randperm(tokens * choices) % rows
    indices = draw.on_device(places.to(draw.choice([torch.int32, torch.int64])))
    draw.compare(
        lambda x, probs: torch_npu.npu_moe_token_unpermute(x, indices, probs),
        draw.floats(rows, width),
        draw.floats(tokens, choices, dtype=draw.choice([None, torch.float32])),
        formula=lambda x, probs: (x[places].view(tokens, choices, -1) * probs[..., None]).sum(1),
        terms=[1.0],
    )
