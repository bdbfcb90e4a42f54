"""torch_npu.atb, against attention by its definition."""

import pytest
import torch

import torch_npu
from tests.ops.npu.attention_formulas import attend, band, block_table, gathered, hiding
from tests.support import assert_rounded_once, each_float, random

HEADS, WIDTH, ROTARY = 3, 16, 4


@each_float
def test_decoding_over_paged_caches(dtype):
    lengths, table = [9, 2], block_table([9, 2], 4, 6)
    shapes = [(2, HEADS, WIDTH), (2, HEADS, ROTARY), (6, 4, 1, WIDTH), (6, 4, 1, ROTARY)]
    operands = [random(*shape, dtype=dtype) for shape in shapes]
    query, key = torch.cat(operands[:2], -1), torch.cat(operands[2:], -1).transpose(1, 2)
    keys = [gathered(key, table[i], length) for i, length in enumerate(lengths)]
    expected = [
        attend(query[i, :, None], it, it[..., :WIDTH], 0.3)[0][:, 0] for i, it in enumerate(keys)
    ]
    arguments = [it.to("npu", dtype) for it in operands] + [table.npu(), lengths, HEADS, 0.3, 1]
    output = torch.empty_like(arguments[0])
    torch_npu.atb.npu_multi_head_latent_attention(*arguments, output=output)
    assert_rounded_once(output, torch.stack(expected), dtype)
    with pytest.raises(RuntimeError, match="cache_mode must be one of"):
        torch_npu.atb.npu_multi_head_latent_attention(*arguments, cache_mode="int8_nzcache")


def test_a_ring_of_two_parts_is_attention_to_both():
    query, key, value = random(5, HEADS, 20), random(12, HEADS, 20), random(12, HEADS, WIDTH)
    expected, largest, total = attend(
        *(it.transpose(0, 1) for it in (query, key, value)), 0.3, hiding(band(5, 12, mode=3))
    )

    def ring(keys, **options):
        parts = [
            *query.split(WIDTH, -1),
            *key[keys].split(WIDTH, -1),
            value[keys],
            torch.ones(8, 8).triu(1),
        ]
        lengths = torch.tensor([[5], [len(key[keys])]], dtype=torch.int32)
        return torch_npu.atb.npu_ring_mla(
            *(it.float().npu() for it in parts), lengths, HEADS, HEADS, qk_scale=0.3, **options
        )

    out, log_sum = ring(slice(7, 12), mask_type="mask_type_triu", calc_type="calc_type_first_ring")
    ring(slice(7), pre_out=out, prev_lse=log_sum, output=out, softmax_lse=log_sum)
    assert_rounded_once(out, expected.transpose(0, 1), torch.float32)
    assert_rounded_once(log_sum, (largest + total.log())[..., 0], torch.float32)


def test_loading_sequences_from_paged_caches():
    lengths, table = [9, 2], block_table([9, 2], 4, 6)
    caches = torch.randn(6, 4, 1, WIDTH), torch.randn(6, 4, 1, ROTARY)
    loaded = torch_npu.atb.npu_paged_cache_load(
        *(it.npu() for it in (*caches, table, torch.tensor(lengths).int()))
    )
    for cache, tokens in zip(caches, loaded, strict=True):
        parts = [gathered(cache.transpose(1, 2), table[i], n) for i, n in enumerate(lengths)]
        assert tokens.cpu().equal(torch.cat(parts, 1).transpose(0, 1))
