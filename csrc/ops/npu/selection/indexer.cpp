// DeepSeek's lightning indexer, which chooses the keys that each token attends to.
#include <ATen/TensorOperators.h>

#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/selection/sequences.h"

namespace softnpu::ops::THIS_FILE {
namespace {

// A key's score is the sum over the heads of weight * relu(query . key).
Results choose_keys(const Arguments& args) {
  const TokenLayout layout(args);
  const Tensor query = args.tensor("query");
  const Tensor key = args.tensor("key");
  const Tensor query_scale = args.tensor("query_dequant_scale");
  const Tensor key_scale = args.tensor("key_dequant_scale");
  query_scale.defined() ? expect_dtype("query", query, at::kChar) : expect_floating("query", query);
  expect_dtype("key", key, query.scalar_type());
  expect_shape("key", key, layout.key_shape({1, query.sym_size(-1)}));
  for (const char* name : {"weights", "query_dequant_scale"}) {
    expect_floating(name, args.tensor(name));
    expect_shape(name, args.tensor(name), layout.query_shape({query.sym_size(-2)}));
  }
  expect_floating("key_dequant_scale", key_scale);
  expect_shape("key_dequant_scale", key_scale, layout.key_shape({1}));
  for (const char* name : {"query_quant_mode", "key_quant_mode"})
    expect_between(name, args.integer(name, 0), 0, 0);

  const int64_t count = expect_between("sparse_count", args.integer("sparse_count"), 1, 1 << 20);
  const at::SymDimVector shape = layout.query_shape({1, count});
  const bool wants_scores = args.flag("return_value", false);
  const Tensor chosen = query.new_empty_symint(shape, at::kInt);
  const Tensor scores = wants_scores ? query.new_empty_symint(shape) : query.new_empty({0});
  if (args.are_fake()) return {chosen, scores};

  const Tensor chosen_rows = layout.query_rows(chosen.fill_(-1)).squeeze(1);
  if (wants_scores) scores.fill_(-std::numeric_limits<float>::infinity());
  Tensor queries = layout.query_rows(query).to(at::kFloat);
  if (query_scale.defined()) queries = queries * layout.query_rows(query_scale).unsqueeze(-1);
  const Tensor weights = layout.query_rows(args.tensor("weights")).to(at::kFloat);
  for (const TokenLayout::Sequence& sequence : layout.read()) {
    Tensor keys = layout.key_rows(key, sequence.slots).to(at::kFloat);
    if (key_scale.defined()) keys = keys * layout.key_rows(key_scale, sequence.slots);
    for (int64_t row = sequence.queries.begin; row < sequence.queries.end; ++row) {
      const int64_t visible = sequence.visible(row);
      const Tensor products = keys.narrow(0, 0, visible).mm(queries[row].t());
      const auto [best, order] =
          products.relu_().mv(weights[row]).sort(/*stable=*/true, 0, /*descending=*/true);
      const int64_t kept = std::min(count, visible);
      chosen_rows[row].narrow(0, 0, kept).copy_(order.narrow(0, 0, kept));
      if (wants_scores)
        layout.query_rows(scores)[row][0].narrow(0, 0, kept).copy_(best.narrow(0, 0, kept));
    }
  }
  return {chosen, scores};
}

Results choose_quantized_keys(const Arguments& args) { return {choose_keys(args)[0]}; }

const std::string kOptions =
    "Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, Tensor? "
    "block_table=None, str layout_query='BSND', str layout_key='BSND', int sparse_count=2048, int "
    "sparse_mode=3, int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807";

const Registration registration{
    {.schema = "npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *, " + kOptions +
               ", bool return_value=False) -> (Tensor, Tensor)",
     .body = choose_keys,
     .effects = {.partial = {"key", "block_table"}},
     .notes = "The best key comes first, and of equal ones the earlier. -1 fills a short row"},
    {.schema = "npu_quant_lightning_indexer(Tensor query, Tensor key, Tensor weights, Tensor "
               "query_dequant_scale, Tensor key_dequant_scale, int query_quant_mode, int "
               "key_quant_mode, *, " +
               kOptions + ", int? query_dtype=None, int? key_dtype=None) -> Tensor",
     .body = choose_quantized_keys,
     .effects = {.partial = {"key", "key_dequant_scale", "block_table"}},
     .notes = "The same for int8"},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
