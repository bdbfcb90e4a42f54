// Latent attention of each token to the keys that an indexer has chosen for it.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/selection/sequences.h"

namespace softnpu::ops::THIS_FILE {
namespace {

// Gives the keys and the values in those slots, each as [slots, width].
using ReadCache = c10::function_ref<std::array<Tensor, 2>(std::span<const int64_t>)>;

// The slots of the blocks in `chosen`, up to its first negative entry.
std::vector<int64_t> visible_slots(const TokenLayout::Sequence& sequence, int64_t query,
                                   std::span<const int64_t> chosen, int64_t block_size) {
  std::vector<int64_t> slots;
  for (const int64_t block : chosen) {
    if (block < 0) break;
    const int64_t end = std::min((block + 1) * block_size, sequence.visible(query));
    for (int64_t key = block * block_size; key < end; ++key) slots.push_back(sequence.slots[key]);
  }
  return slots;
}

// `query` holds its rotary part too.
Results attend(const Arguments& args, const TokenLayout& layout, const Tensor& query,
               const c10::SymInt& value_width, ReadCache read_cache) {
  const Tensor indices = args.tensor("sparse_indices");
  expect_dims("sparse_indices", indices, query.dim());
  expect_shape("sparse_indices", indices, layout.query_shape({1, indices.sym_size(-1)}));
  const int64_t block_size =
      expect_between("sparse_block_size", args.integer("sparse_block_size"), 1, 128);
  const int64_t mode = args.integer("attention_mode");
  TORCH_CHECK(mode == 0 || mode == 2, "attention_mode must be 0 or 2, but got ", mode);

  const c10::SymInt heads = query.sym_size(-2);
  const Tensor out = query.new_empty_symint(layout.query_shape({heads, value_width}));
  const bool wants_statistics = args.flag("return_softmax_lse", false);
  at::SymDimVector shape = layout.query_shape({heads});
  shape.insert(shape.end() - 2, 1);
  if (!wants_statistics) shape = {0};
  const Tensor maximum = query.new_empty_symint(shape, at::kFloat);
  const Tensor sum = query.new_empty_symint(shape, at::kFloat);
  if (args.are_fake()) return {out, maximum, sum};

  out.zero_();
  maximum.fill_(-std::numeric_limits<float>::infinity());
  sum.zero_();
  const std::vector<int64_t> chosen = read_integers("sparse_indices", indices, -1, INT32_MAX);
  const int64_t count = indices.size(-1);
  const Tensor queries = layout.query_rows(query).unsqueeze(2);
  const Tensor outs = layout.query_rows(out).unsqueeze(2);
  const double scale = args.real("scale_value");
  const Tensor sinks = args.tensor("sinks");
  for (const TokenLayout::Sequence& sequence : layout.read()) {
    for (int64_t row = sequence.queries.begin; row < sequence.queries.end; ++row) {
      const std::vector<int64_t> slots =
          visible_slots(sequence, row, std::span(chosen).subspan(row * count, count), block_size);
      const auto [keys, values] = read_cache(slots);
      AttentionProblem problem{.query = queries.narrow(0, row, 1),
                               .key = keys.unsqueeze(0).unsqueeze(0),
                               .value = values.unsqueeze(0).unsqueeze(0),
                               .scale = scale,
                               .sinks = sinks};
      problem.set_sequences(std::array{Range{0, 1}}, std::array{Range{0, std::ssize(slots)}},
                            /*packed=*/true);
      const SoftmaxStatistics statistics = problem.attend(outs.narrow(0, row, 1));
      if (!wants_statistics) continue;
      maximum.flatten(0, -2)[row].copy_(statistics.maximum.flatten());
      sum.flatten(0, -2)[row].copy_(statistics.sum.flatten());
    }
  }
  return {out, maximum, sum};
}

Results sparse_attention(const Arguments& args) {
  const TokenLayout layout(args);
  Tensor query = args.tensor("query");
  const Tensor key = args.tensor("key");
  const Tensor value = args.tensor("value");
  const Tensor query_rope = args.tensor("query_rope");
  const Tensor key_rope = args.tensor("key_rope");
  expect_floating("query", query);
  expect_dtype("key", key, query.scalar_type());
  expect_shape("key", key, layout.key_shape({1, query.sym_size(-1)}));
  expect_alike("value", value, key);
  TORCH_CHECK(query_rope.defined() == key_rope.defined(), "query_rope and key_rope go together");
  if (query_rope.defined()) {
    expect_dims("query_rope", query_rope, query.dim());
    const c10::SymInt width = query_rope.sym_size(-1);
    expect_shape("query_rope", query_rope, layout.query_shape({query.sym_size(-2), width}));
    expect_shape("key_rope", key_rope, layout.key_shape({1, width}));
    for (const char* name : {"query_rope", "key_rope"})
      expect_dtype(name, args.tensor(name), query.scalar_type());
    query = at::cat({query, query_rope}, -1);
  }
  return attend(args, layout, query, value.sym_size(-1), [&](std::span<const int64_t> slots) {
    Tensor keys = layout.key_rows(key, slots);
    if (key_rope.defined()) keys = at::cat({keys, layout.key_rows(key_rope, slots)}, 1);
    return std::array{keys, layout.key_rows(value, slots)};
  });
}

// A key's bytes are its int8 latent part, its rotary part in the query's dtype, and an fp32 scale
// for each tile of the first. The latent part is the value too.
Results quantized_sparse_attention(const Arguments& args) {
  const TokenLayout layout(args);
  const Tensor query = args.tensor("query");
  const Tensor key = args.tensor("key");
  expect_floating("query", query);
  for (const char* name : {"key", "value"}) expect_dtype(name, args.tensor(name), at::kChar);
  for (const char* name : {"key_quant_mode", "value_quant_mode"})
    expect_between(name, args.integer(name), 2, 2);
  const int64_t width = query.sym_size(-1).guard_int(__FILE__, __LINE__);
  const int64_t rotary =
      expect_between("rope_head_dim", args.integer("rope_head_dim"), 1, width - 1);
  const int64_t latent = width - rotary;
  const int64_t tile = expect_between("tile_size", args.integer("tile_size"), 1, latent);
  TORCH_CHECK(latent % tile == 0, "tile_size must divide ", latent, ", but is ", tile);
  const std::array<int64_t, 3> bytes{latent, rotary * query.element_size(), latent / tile * 4};
  expect_shape("key", key, layout.key_shape({1, c10::sum_integers(bytes)}));
  return {attend(args, layout, query, latent, [&](std::span<const int64_t> slots) {
    const std::vector<Tensor> parts = layout.key_rows(key, slots).split_with_sizes(bytes, 1);
    const auto numbers = [&](size_t part, at::ScalarType dtype) {
      return parts[part].clone(at::MemoryFormat::Contiguous).view(dtype).to(at::kFloat);
    };
    const Tensor values =
        (parts[0].unflatten(1, {latent / tile, tile}) * numbers(2, at::kFloat).unsqueeze(2))
            .flatten(1);
    return std::array{at::cat({values, numbers(1, query.scalar_type())}, 1), values};
  })[0]};
}

const std::string kLengths =
    "Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, Tensor? "
    "actual_seq_lengths_kv=None, ";
const std::string kModes =
    "int sparse_block_size=1, str layout_query='BSND', str layout_kv='BSND', int sparse_mode=3, "
    "int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807, int "
    "attention_mode=0, ";

const Registration registration{
    {.schema = "npu_sparse_flash_attention(Tensor query, Tensor key, Tensor value, Tensor "
               "sparse_indices, float scale_value, *, " +
               kLengths + "Tensor? query_rope=None, Tensor? key_rope=None, " + kModes +
               "bool return_softmax_lse=False, Tensor? sinks=None) -> (Tensor, Tensor, Tensor)",
     .body = sparse_attention,
     .effects = {.partial = {"key", "value", "key_rope", "block_table"}},
     .notes = "A row of `sparse_indices` ends at its first -1"},
    {.schema = "npu_kv_quant_sparse_flash_attention(Tensor query, Tensor key, Tensor value, Tensor "
               "sparse_indices, float scale_value, int key_quant_mode, int value_quant_mode, *, "
               "Tensor? key_dequant_scale=None, Tensor? value_dequant_scale=None, " +
               kLengths + kModes +
               "int quant_scale_repo_mode=1, int tile_size=128, int rope_head_dim=64, int? "
               "key_dtype=None, int? value_dtype=None, Tensor? sinks=None) -> Tensor",
     .body = quantized_sparse_attention,
     .effects = {.partial = {"key", "block_table"}, .shape_only = {"value"}},
     .notes = "An int8 cache that holds its scales. The values are read from `key`"},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
