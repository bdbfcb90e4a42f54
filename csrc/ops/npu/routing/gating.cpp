// Each token chooses its experts, and their weights, from the router's logits.
#include <ATen/ops/arange.h>

#include <cmath>
#include <numeric>

#include "kernels/threads.h"
#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/routing/slots.h"

namespace softnpu::ops::THIS_FILE {
namespace {

// The columns of each row's k best fp32 scores, best first. Unlike topk, it settles a tie for the
// lower column, as the chip does. NaN counts as infinity.
Tensor best_columns(const Tensor& scores, int64_t k) {
  c10::SymDimVector shape(scores.sym_sizes());
  shape.back() = k;
  Tensor best = scores.new_empty_symint(shape, at::kLong);
  if (scores.is_meta() || best.numel() == 0) return best;

  const Tensor keys = scores.nan_to_num(INFINITY, INFINITY, -INFINITY).contiguous();
  const int64_t width = keys.size(-1);
  const auto* all = keys.const_data_ptr<float>();
  auto* out = best.mutable_data_ptr<int64_t>();
  kernels::parallel_for(best.numel() / k, kernels::ceil_div(4096, width), [&](kernels::Range rows) {
    Indices columns(width);
    std::iota(columns.begin(), columns.end(), 0);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* key = all + row * width;
      std::partial_sort_copy(
          columns.begin(), columns.end(), out + row * k, out + (row + 1) * k,
          [key](int64_t a, int64_t b) { return key[a] > key[b] || (key[a] == key[b] && a < b); });
    }
  });
  return best;
}

int64_t read_k(const Arguments& args, const c10::SymInt& candidates) {
  const int64_t k = args.integer("k");
  TORCH_CHECK(k >= 0 && candidates >= k, "k must be between 0 and ", candidates, ", but got ", k);
  return k;
}

Tensor read_logits(const Arguments& args, int64_t most_dims) {
  const Tensor x = args.tensor("x");
  expect_floating("x", x);
  expect_dims("x", x, 2, most_dims);
  return x.to(at::kFloat).contiguous();
}

bool read_switch(const Arguments& args, std::string_view name) {
  return expect_between(name, args.integer(name, 0), 0, 1) == 1;
}

// The weights, the experts, and the softmax over all experts if it came first.
std::array<Tensor, 3> choose_by_softmax(const Arguments& args) {
  const Tensor logits = read_logits(args, 3);
  const bool softmax_last = read_switch(args, "renorm");
  const Tensor scores = softmax_last ? logits : logits.softmax(-1);
  const Tensor experts = best_columns(scores, read_k(args, logits.sym_size(-1)));
  const Tensor chosen = scores.gather(-1, experts);
  if (const Tensor finished = args.tensor("finished"); finished.defined()) {
    expect_dtype("finished", finished, at::kBool);
    expect_shape("finished", finished, logits.sym_sizes().slice(0, logits.dim() - 1));
    if (!args.are_fake()) experts.masked_fill_(finished.unsqueeze(-1), logits.size(-1));
  }
  return {(softmax_last ? chosen.softmax(-1) : chosen).to(args.tensor("x").scalar_type()),
          experts.to(at::kInt), softmax_last ? Tensor() : scores};
}

// The third result numbers the slots choice by choice, for npu_moe_init_routing.
Results top_k_softmax(const Arguments& args) {
  const auto [weights, experts, softmax] = choose_by_softmax(args);
  const Tensor numbers = experts.new_empty_symint(experts.sym_sizes());
  if (!args.are_fake()) {
    const Tensor by_choice = numbers.movedim(-1, 0);
    by_choice.copy_(at::arange(numbers.numel(), numbers.options()).view(by_choice.sizes()));
  }
  return {weights, experts, numbers};
}

Results top_k_softmax_v2(const Arguments& args) {
  const auto [weights, experts, softmax] = choose_by_softmax(args);
  const bool returns_softmax = args.flag("output_softmax", false) && softmax.defined();
  return {weights, experts, returns_softmax ? softmax : weights.new_empty({0}, at::kFloat)};
}

// The best experts within the best groups. A group scores its best expert, or its best two.
Tensor choose_by_groups(const Arguments& args, Tensor scores) {
  const int64_t groups = expect_between("group_count", args.integer("group_count"), 1, INT32_MAX);
  const int64_t kept = expect_between("k_group", args.integer("k_group"), 1, groups);
  const int64_t leaders = read_switch(args, "group_select_mode") ? 2 : 1;
  const c10::SymInt size = scores.sym_size(1) / groups;
  TORCH_CHECK(size * groups == scores.sym_size(1) && (kept == groups || size >= leaders),
              "group_count must divide the ", scores.sym_size(1),
              " experts into groups of at least ", leaders, ", but got ", groups);
  const int64_t k = read_k(args, size * kept);
  if (const Tensor bias = args.tensor("bias"); bias.defined()) {
    expect_floating("bias", bias);
    expect_shape("bias", bias, {scores.sym_size(1)});
    scores = scores.add(bias);
  }
  if (kept < groups && !args.are_fake()) {
    const Tensor grouped = scores.unflatten(1, {groups, -1});
    const Tensor merits = grouped.gather(2, best_columns(grouped, leaders)).sum(2);
    const Tensor left_out =
        merits.new_ones(merits.sizes(), at::kBool).scatter_(1, best_columns(merits, kept), false);
    scores = grouped.masked_fill(left_out.unsqueeze(2), -INFINITY).flatten(1);
  }
  return best_columns(scores, k);
}

// A table names the experts of each token id, so nothing is ranked.
Tensor choose_by_table(const Arguments& args, const Tensor& scores) {
  const Tensor ids = args["input_ids"].toTensor();
  const Tensor table = args["tid2eid"].toTensor();
  expect_shape("input_ids", ids, {scores.sym_size(0)});
  expect_index_dtype("tid2eid", table);
  expect_dims("tid2eid", table, 2);
  expect_shape("tid2eid", table, {table.sym_size(0), read_k(args, scores.sym_size(1))});
  args.accept_hints({"bias", "k_group", "group_count", "group_select_mode"});
  Indices rows;
  if (!args.are_fake()) rows = read_integers("input_ids", ids, 0, table.size(0) - 1);
  const Tensor experts = take_rows(table, rows, scores.sym_size(0));
  if (!args.are_fake()) read_integers("tid2eid", experts, 0, scores.size(1) - 1);
  return experts.to(at::kLong);
}

// How scores come from logits, and weights from the chosen scores.
struct Weighting {
  explicit Weighting(const Arguments& args)
      : sigmoid(read_switch(args, "norm_type")),
        adds_up_to_one(read_switch(args, "renorm") || sigmoid),
        factor(args.real("routed_scaling_factor")),
        epsilon(args.real("eps")) {}

  Tensor total(const Tensor& chosen) const { return chosen.sum(1, true).add(epsilon); }

  bool sigmoid;
  bool adds_up_to_one;
  double factor;
  double epsilon;
};

Results top_k(const Arguments& args) {
  const Tensor logits = read_logits(args, 2);
  const Weighting weighting(args);
  args.accept_hints({"out_flag"});
  const Tensor scores = weighting.sigmoid ? logits.sigmoid() : logits.softmax(1);
  const bool by_table = args.has("input_ids") || args.has("tid2eid");
  const Tensor experts = by_table ? choose_by_table(args, scores) : choose_by_groups(args, scores);
  Tensor weights = scores.gather(1, experts);
  if (weighting.adds_up_to_one) weights = weights.div(weighting.total(weights));
  return {weights.mul(weighting.factor).to(args.tensor("x").scalar_type()), experts.to(at::kInt),
          scores};
}

Results top_k_backward(const Arguments& args) {
  const Tensor scores = args.tensor("x_norm");
  const Tensor grad_y = args.tensor("grad_y");
  Tensor experts = args.tensor("expertIdx");
  const Weighting weighting(args);
  expect_dtype("x_norm", scores, at::kFloat);
  expect_dims("x_norm", scores, 2);
  expect_floating("grad_y", grad_y);
  expect_dims("grad_y", grad_y, 2);
  expect_shape("grad_y", grad_y, {scores.sym_size(0), grad_y.sym_size(1)});
  expect_shape("expertIdx", experts, grad_y.sym_sizes());
  if (args.are_fake()) return {grad_y.new_empty_symint(scores.sym_sizes())};

  read_integers("expertIdx", experts, 0, scores.size(1) - 1);
  experts = experts.to(at::kLong);
  Tensor grad = grad_y.to(at::kFloat).mul(weighting.factor);
  if (weighting.adds_up_to_one) {
    const Tensor chosen = scores.gather(1, experts);
    const Tensor total = weighting.total(chosen);
    grad = grad.sub(grad.mul(chosen).sum(1, true).div(total)).div(total);
  }
  grad = scores.new_zeros(scores.sizes()).scatter_add_(1, experts, grad).mul_(scores);
  grad.sub_(scores.mul(weighting.sigmoid ? grad : grad.sum(1, true)));
  return {grad.to(grad_y.scalar_type())};
}

void top_k_gradient(Backward& pass) {
  const Arguments& args = pass.arguments();
  pass.set("x", call("npu::npu_moe_gating_top_k_backward",
                     {pass.result(2), pass.grad(0), pass.result(1), args["renorm"],
                      args["norm_type"], args["routed_scaling_factor"], args["eps"]})[0]);
}

const Registration registration{
    {.schema = "npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) -> (Tensor, "
               "Tensor, Tensor)",
     .body = top_k_softmax,
     .notes = "A finished row gets the number of experts as its index"},
    {.schema = "npu_moe_gating_top_k_softmax_v2(Tensor x, *, int k=1, Tensor? finished=None, int? "
               "renorm=0, bool? output_softmax=False) -> (Tensor, Tensor, Tensor)",
     .body = top_k_softmax_v2},
    {.schema = "npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? "
               "input_ids=None, Tensor? tid2eid=None, int k_group=1, int group_count=1, int "
               "group_select_mode=0, int renorm=0, int norm_type=0, bool out_flag=False, float "
               "routed_scaling_factor=1.0, float eps=1e-20) -> (Tensor, Tensor, Tensor)",
     .body = top_k,
     .gradient = {.formula = top_k_gradient, .inputs = {"x"}, .saved_results = {1, 2}},
     .notes =
         "The scores are always returned. With `tid2eid`, the bias and the groups play no part"},
    {.schema =
         "npu_moe_gating_top_k_backward(Tensor x_norm, Tensor grad_y, Tensor expertIdx, *, int "
         "renorm=0, int norm_type=0, float routed_scaling_factor=1.0, float eps=1e-20) -> Tensor",
     .body = top_k_backward,
     .notes = "Softmax as well as sigmoid"},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
