"""What operators declare is well formed, and the checker and graphs act on it."""

import pytest
import torch
import torch.nn.functional as F

import softnpu
import torch_npu
from softnpu import _C


def test_effects_name_operators_and_arguments_that_exist():
    for full_name, effects in _C.declared_effects().items():
        name, _, overload = full_name.partition(".")
        schemas = torch._C._jit_get_schemas_for_operator(name)
        schemas = [it for it in schemas if overload in ("", it.overload_name)]
        assert schemas, f"there is no operator {full_name}"
        arguments = {argument.name for schema in schemas for argument in schema.arguments}
        assert {it for names in effects.values() for it in names} <= arguments, full_name


def races(on_side_stream, on_default_stream):
    with softnpu.check(raises=False) as report:
        with torch.npu.stream(torch.npu.Stream()):
            on_side_stream()
        on_default_stream()
        torch.npu.synchronize()
    return any(finding.rule == "stream-race" for finding in report.findings)


@pytest.mark.parametrize(
    ("use", "reads_every_row"),
    [
        (lambda x, rows: x.index_select(0, rows), False),
        (lambda x, rows: x[rows], False),
        (lambda x, rows: F.embedding(rows, x), False),
        (lambda x, rows: x.index_fill_(0, rows, 1), False),
        (lambda x, rows: torch_npu.npu_gather_sparse_index(x, rows), False),
        (lambda x, rows: torch.zeros_like(x), False),
        (lambda x, rows: x.index_add(0, rows, x.new_ones(1, 8)), True),
        (lambda x, rows: x.masked_fill(x.new_ones(1).bool(), 1), True),
        (lambda x, rows: torch_npu.npu_scatter_nd_update(x, rows[None], x.new_ones(1, 8)), True),
        (lambda x, rows: torch_npu.npu_scatter_nd_update_(x, rows[None], x.new_ones(1, 8)), False),
    ],
)
def test_only_a_use_of_every_row_races_with_a_write_to_another(use, reads_every_row):
    x, rows = torch.ones(4, 8).npu(), torch.tensor([0]).npu()
    assert races(x[3].zero_, lambda: use(x, rows)) == reads_every_row


def test_a_cache_s_operator_reads_all_of_the_new_tokens():
    key, cache = torch.ones(2, 1, 16).half().npu(), torch.zeros(2, 16, 1, 16).half().npu()
    slots = torch.tensor([0, 1]).int().npu()

    def store():
        torch_npu._npu_reshape_and_cache_siso(key, cache, slots)

    assert races(key[1].zero_, store)
    assert not races(cache[1].zero_, store)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_writes_its_statistics_only_in_training(training):
    norm, x = torch.nn.BatchNorm1d(3).npu().train(training), torch.randn(4, 3).npu()
    assert races(lambda: norm(x), norm.running_mean.sum) == training


def test_a_graph_updates_only_declared_lengths():
    query, keys = torch.randn(1, 1, 1, 16).half().npu(), torch.randn(1, 1, 8, 16).half().npu()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        output, _ = torch_npu.npu_fused_infer_attention_score(
            query, keys, keys, input_layout="BNSD", actual_seq_lengths_kv=[8]
        )
    with pytest.raises(RuntimeError, match="atten_mask"):
        graph.update([{"atten_mask": torch.zeros(1, 8, dtype=torch.bool)}])
    graph.update([{"actual_seq_lengths_kv": [1]}])
    graph.replay()
    torch.testing.assert_close(output, keys[:, :, :1])


def test_a_profile_shows_an_operator_as_one_kernel_in_any_namespace():
    key, cache = torch.ones(2, 1, 16).npu(), torch.zeros(2, 16, 1, 16).npu()
    slots = torch.tensor([0, 1]).int().npu()
    with torch.profiler.profile() as profile:
        torch.ops.atb._npu_reshape_and_cache_siso(key, cache, slots)
    kernels = [it.name for it in profile.events() if it.device_type.name != "CPU"]
    assert kernels == ["_npu_reshape_and_cache_siso"]
