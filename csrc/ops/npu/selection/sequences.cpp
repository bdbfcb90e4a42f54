#include "ops/npu/selection/sequences.h"

#include <numeric>

#include "ops/define/checks.h"
#include "ops/npu/cache/slots.h"

namespace softnpu::ops {
namespace {

at::SymDimVector joined(c10::SymIntArrayRef first, c10::SymIntArrayRef rest) {
  at::SymDimVector shape(first.begin(), first.end());
  shape.append(rest.begin(), rest.end());
  return shape;
}

}  // namespace

TokenLayout::TokenLayout(const Arguments& args) : args_(args) {
  const std::string_view name = args.name_among({"layout_key", "layout_kv"});
  const std::string_view queries = args.text("layout_query");
  expect_one_of("layout_query", queries, {"BSND", "TND"});
  paged_ = expect_one_of(name, args.text(name), {"PA_BSND", queries}) == 0;
  query_dims_ = queries == "TND" ? 1 : 2;
  key_dims_ = paged_ ? 2 : query_dims_;
  expect_dims("query", args.tensor("query"), query_dims_ + 2);
  expect_dims("key", args.tensor("key"), key_dims_ + 2);
  TORCH_CHECK(args.tensor("key").sym_size(-2) == 1, "key must have one head, but has shape ",
              args.tensor("key").sym_sizes());
}

at::SymDimVector TokenLayout::query_shape(c10::SymIntArrayRef rest) const {
  return joined(args_.tensor("query").sym_sizes().slice(0, query_dims_), rest);
}

at::SymDimVector TokenLayout::key_shape(c10::SymIntArrayRef rest) const {
  return joined(args_.tensor("key").sym_sizes().slice(0, key_dims_), rest);
}

Tensor TokenLayout::key_rows(const Tensor& tensor, std::span<const int64_t> slots) const {
  std::vector<int64_t> shape = tensor.sizes().slice(key_dims_ - 1).vec();
  shape[0] = std::ssize(slots);
  const Tensor rows = tensor.new_empty(shape);
  gather_slots({rows}, {tensor, key_dims_}, slots);
  return rows.flatten(1);
}

std::vector<int64_t> TokenLayout::lengths(std::string_view name) const {
  expect_dims(name, args_.tensor(name), 1);
  return read_integers(name, args_.tensor(name), 0, INT32_MAX);
}

std::vector<Range> TokenLayout::flat_ranges(std::string_view name, const Tensor& tensor,
                                            int64_t dims) const {
  if (dims == 1) return packed_ranges(name, lengths(name), Lengths::cumulative, tensor.size(0));
  std::vector<Range> ranges = leading_ranges(name, lengths(name), tensor.size(0), tensor.size(1));
  for (int64_t i = 0; i < tensor.size(0); ++i)
    ranges[i] = {i * tensor.size(1), i * tensor.size(1) + ranges[i].end};
  return ranges;
}

std::vector<TokenLayout::Sequence> TokenLayout::read() const {
  const int64_t mode = args_.integer("sparse_mode");
  TORCH_CHECK(mode == 0 || mode == 3, "sparse_mode must be 0 or 3, but got ", mode);
  const std::string_view name =
      args_.name_among({"actual_seq_lengths_key", "actual_seq_lengths_kv"});
  const Tensor key = args_.tensor("key");
  const auto queries = flat_ranges("actual_seq_lengths_query", args_.tensor("query"), query_dims_);
  AttentionProblem table{.key = key.transpose(1, 2)};
  const std::vector<Range> keys = paged_ ? table.read_pages(args_["block_table"].toTensor(), name,
                                                            lengths(name), std::ssize(queries))
                                         : flat_ranges(name, key, key_dims_);
  TORCH_CHECK(queries.size() == keys.size(), "there are ", queries.size(),
              " sequences of queries, but ", keys.size(), " of keys");

  std::vector<Sequence> sequences;
  const int64_t block_size = key.size(1);
  for (int64_t i = 0; i < std::ssize(keys); ++i) {
    std::vector<int64_t> slots(keys[i].size());
    std::iota(slots.begin(), slots.end(), keys[i].begin);
    for (int64_t& slot : std::span(slots).first(paged_ ? slots.size() : 0))
      slot = table.pages[i * table.pages_per_sequence + slot / block_size] * block_size +
             slot % block_size;
    sequences.push_back({queries[i], std::move(slots), mode == 3});
  }
  return sequences;
}

int64_t TokenLayout::Sequence::visible(int64_t query) const {
  const int64_t later = is_causal ? queries.end - 1 - query : 0;
  return std::max<int64_t>(std::ssize(slots) - later, 0);
}

}  // namespace softnpu::ops
