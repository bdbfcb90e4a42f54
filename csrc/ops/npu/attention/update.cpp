// Joins the results of attention over parts of the keys into that over all of them.
#include "ops/npu/attention/update.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include "ops/define/checks.h"
#include "ops/define/operator.h"

namespace softnpu::ops {

PartialAttention join_attention(at::TensorList outs, at::TensorList log_sums) {
  // The chip's attention gives a row without keys an infinity of either sign.
  const float none = -std::numeric_limits<float>::infinity();
  Tensor parts = at::stack(log_sums);
  const Tensor is_empty = parts.isinf();
  parts = parts.masked_fill(is_empty, none);
  const Tensor whole = parts.logsumexp(0);
  const Tensor terms = at::stack(outs) * (parts - whole).exp().unsqueeze(-1);
  return {terms.masked_fill(is_empty.unsqueeze(-1), 0).sum(0).to(outs[0].scalar_type()), whole};
}

namespace {

Results attention_update(const Arguments& args) {
  const std::vector<Tensor> log_sums = args.tensors("lse");
  const std::vector<Tensor> outs = args.tensors("local_out");
  // With 0 the chip leaves the second result unwritten.
  expect_between("update_type", args.integer("update_type"), 0, 1);
  TORCH_CHECK(!outs.empty() && outs.size() == log_sums.size(),
              "lse and local_out must hold equally many tensors, and at least one, but hold ",
              log_sums.size(), " and ", outs.size());
  expect_floating("local_out", outs[0]);
  expect_dims("local_out", outs[0], 2);
  for (size_t i = 0; i < outs.size(); ++i) {
    expect_alike("local_out", outs[i], outs[0]);
    expect_dtype("lse", log_sums[i], at::kFloat);
    expect_shape("lse", log_sums[i], outs[0].sym_size(0));
  }
  if (args.are_fake())
    return {outs[0].new_empty_symint(outs[0].sym_sizes()),
            log_sums[0].new_empty_symint(log_sums[0].sym_sizes())};
  const auto [out, log_sum] = join_attention(outs, log_sums);
  return {out, log_sum};
}

const Registration update_registration{
    {.schema = "npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) -> "
               "(Tensor, Tensor)",
     .body = attention_update,
     .notes = "A part whose `lse` is infinite has no keys. Both results are always filled"},
};

}  // namespace
}  // namespace softnpu::ops
