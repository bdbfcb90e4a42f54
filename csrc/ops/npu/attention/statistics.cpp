#include "ops/npu/attention/statistics.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/maximum.h>

#include <numeric>

#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/attention/layout.h"
#include "ops/shared/tensors.h"

namespace softnpu::ops {

namespace {

// Of a tensor whose last dimension has size 1.
Tensor with_copies(const Tensor& statistic) {
  at::SymDimVector shape(statistic.sym_sizes());
  shape.back() = kStatisticCopies;
  Tensor copies = statistic.new_empty_symint(shape);
  if (copies.is_meta()) return copies;
  const InputRows column(statistic, 1);
  kernels::convert({kernels::Matrix(column).transposed().repeated(kStatisticCopies).transposed(),
                    output_rows(copies, kStatisticCopies)});
  return copies;
}

}  // namespace

Tensor StatisticsFormat::stored_rows(int64_t tokens, int64_t heads, c10::Device device) const {
  const Tensor result = empty_on(device, {tokens * heads}, at::kLong);
  auto* rows = result.mutable_data_ptr<int64_t>();
  std::iota(rows, rows + tokens * heads, 0);
  for (const Range sequence : sequences_) {
    for (int64_t i = 0; i < sequence.size() * heads; ++i) {
      rows[sequence.begin * heads + i] =
          sequence.begin * heads + i % heads * sequence.size() + i / heads;
    }
  }
  return result;
}

Tensor StatisticsFormat::write(const Tensor& statistic) const {
  if (!packed_) return with_copies(statistic);
  Tensor by_token = Layout("TND").arrange(statistic);
  if (!by_token_ && !statistic.is_meta()) {
    const Tensor flat = by_token.flatten();
    by_token =
        flat.index_copy(0, stored_rows(by_token.size(0), by_token.size(1), flat.device()), flat)
            .view_as(by_token);
  }
  return with_copies(by_token);
}

Tensor StatisticsFormat::read(std::string_view name, const Tensor& stored) const {
  expect_dtype(name, stored, at::kFloat);
  expect_dims(name, stored, packed_ ? 3 : 4);
  TORCH_CHECK(stored.sym_size(-1) == kStatisticCopies, name, " must end in a dimension of ",
              kStatisticCopies, ", but has shape ", stored.sym_sizes());
  Tensor first = stored.narrow(-1, 0, 1);
  if (!packed_) return first;
  if (!by_token_ && !stored.is_meta()) {
    TORCH_CHECK(sequences_.empty() || sequences_.back().end <= stored.size(0), name,
                " has too few tokens: its shape is ", stored.sizes());
    first = first.flatten()
                .index_select(0, stored_rows(stored.size(0), stored.size(1), stored.device()))
                .view_as(first);
  }
  return Layout("TND").view(name, first, -1);
}

namespace {

// Joins the results of attending to two sets of keys.
Results ring_attention_update(const Arguments& args) {
  const Layout layout(args.text("input_layout"));
  expect_one_of("input_layout", args.text("input_layout"), {"SBH", "TND"});
  const std::string_view softmax_layout = args.text("input_softmax_layout");
  expect_one_of("input_softmax_layout", softmax_layout, {"", "SBH", "TND"});
  const Tensor model = args.tensor("prev_attn_out");
  expect_floating("prev_attn_out", model);
  expect_dims("prev_attn_out", model, 3);
  expect_alike("cur_attn_out", args.tensor("cur_attn_out"), model);

  StatisticsFormat format;
  if (layout.is_packed()) {
    std::vector<Range> sequences;
    if (!args.are_fake()) {
      const auto ends =
          read_integers("actual_seq_qlen", args.tensor("actual_seq_qlen"), 0, model.size(0));
      sequences = packed_ranges("actual_seq_qlen", ends, Lengths::cumulative, model.size(0));
    }
    format = {sequences, softmax_layout == "TND"};
  }
  const Tensor first_maximum = format.read("prev_softmax_max", args.tensor("prev_softmax_max"));
  const auto result = [&](std::string_view name) {
    return layout.view(name, args.tensor(name), first_maximum.sym_size(1)).to(at::kFloat);
  };
  const Tensor first = result("prev_attn_out");
  const auto statistic = [&](std::string_view name) {
    Tensor value = format.read(name, args.tensor(name));
    expect_shape(name, value, {first.sym_size(0), first.sym_size(1), first.sym_size(2), 1});
    return value;
  };
  const Tensor maximum = at::maximum(statistic("prev_softmax_max"), statistic("cur_softmax_max"));
  // A query that saw no key has a maximum of -infinity and a sum of 0.
  const Tensor offset = maximum.clamp_min(std::numeric_limits<float>::lowest());
  const Tensor first_share = statistic("prev_softmax_sum") * (first_maximum - offset).exp();
  const Tensor second_share =
      statistic("cur_softmax_sum") * (statistic("cur_softmax_max") - offset).exp();
  const Tensor sum = first_share + second_share;
  const Tensor out =
      (first * first_share + result("cur_attn_out") * second_share) / sum.masked_fill(sum == 0, 1);
  return {layout.arrange(out.to(model.scalar_type())), format.write(maximum), format.write(sum)};
}

const Registration registration{
    {.schema = "npu_ring_attention_update(Tensor prev_attn_out, Tensor prev_softmax_max, Tensor "
               "prev_softmax_sum, Tensor cur_attn_out, Tensor cur_softmax_max, Tensor "
               "cur_softmax_sum, *, Tensor? actual_seq_qlen=None, str input_layout='SBH', str "
               "input_softmax_layout='') -> (Tensor, Tensor, Tensor)",
     .body = ring_attention_update,
     .host_tensors = {"actual_seq_qlen"}},
};

}  // namespace
}  // namespace softnpu::ops
