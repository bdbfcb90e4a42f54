// Functions of rows of logits: softmaxes with masks and biases, and the filter for sampling.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/ones.h>

#include <limits>

#include "ops/define/checks.h"
#include "ops/define/operator.h"

namespace softnpu::ops::THIS_FILE {
namespace {

// Finite, so that a row which is masked throughout comes out uniform.
constexpr double kMaskedScore = -10000;
constexpr int64_t kMostDims = 64;

Tensor scores_in(const Arguments& args, std::string_view name) {
  Tensor scores = args.tensor(name);
  expect_floating(name, scores);
  expect_dims(name, scores, 1, kMostDims);
  return scores;
}

Tensor softmax_backward(const Tensor& grad, const Tensor& probabilities) {
  return at::_softmax_backward_data(grad.to(at::kFloat), probabilities.to(at::kFloat), -1,
                                    at::kFloat);
}

Tensor mask_for(const Arguments& args, const Tensor& scores) {
  Tensor mask = args.tensor("mask");
  expect_dtype("mask", mask, at::kBool);
  if (args.flag("fixed_triu_mask")) {
    TORCH_CHECK(scores.dim() >= 2, "fixed_triu_mask needs matrices, but got shape ",
                scores.sym_sizes());
    return at::ones_symint({scores.sym_size(-2), scores.sym_size(-1)}, mask.options()).triu(1);
  }
  TORCH_CHECK(at::is_expandable_to(mask.sym_sizes(), scores.sym_sizes()), "mask must broadcast to ",
              scores.sym_sizes(), ", but has shape ", mask.sym_sizes());
  return mask;
}

Results scaled_masked_softmax(const Arguments& args) {
  const Tensor x = scores_in(args, "x");
  const Tensor mask = mask_for(args, x);
  const Tensor scores = x.to(at::kFloat).mul(args.real("scale")).masked_fill_(mask, kMaskedScore);
  return {scores.softmax(-1).to(x.scalar_type())};
}

Results scaled_masked_softmax_backward(const Arguments& args) {
  const Tensor y = scores_in(args, "y");
  const Tensor grad = args.tensor("y_grad");
  expect_alike("y_grad", grad, y);
  const Tensor mask = mask_for(args, y);
  return {
      softmax_backward(grad, y).mul(args.real("scale")).masked_fill_(mask, 0).to(y.scalar_type())};
}

// A stack of matrices like those of `x`, as [count, rows, columns]. It has 3 to 5 dimensions, and
// all of them before the matrices are 1, but for the one that `count_dim` names.
Tensor as_stack(std::string_view name, const Tensor& stack, int64_t count_dim, const Tensor& x) {
  expect_floating(name, stack);
  expect_dims(name, stack, 3, 5);
  const c10::SymInt count = stack.sym_size(std::max(count_dim, -stack.dim()));
  std::vector<c10::SymInt> shape(stack.dim(), 1);
  shape.end()[std::max(count_dim, -stack.dim())] = count;
  shape.end()[-2] = x.sym_size(-2);
  shape.end()[-1] = x.sym_size(-1);
  expect_shape(name, stack, shape);
  return stack.to(at::kFloat).reshape_symint({count, x.sym_size(-2), x.sym_size(-1)});
}

// Windowed attention. x is [batch, windows, heads, rows, columns], or has the first two merged.
// Each window has a mask to add, and each head a bias.
Results softmax_with_position_bias(const Arguments& args) {
  args.accept_hints({"inner_precision_mode"});
  const Tensor x = args.tensor("x");
  expect_floating("x", x);
  expect_dims("x", x, 4, 5);
  const Tensor bias = as_stack("relative_pos_bias", args.tensor("relative_pos_bias"), -3, x);
  TORCH_CHECK(bias.sym_size(0) == x.sym_size(-3), "relative_pos_bias must have ", x.sym_size(-3),
              " heads, but has ", bias.sym_size(0));
  Tensor scores = x.to(at::kFloat).mul(args.real("scale_value"));
  if (args.has("atten_mask")) {
    const Tensor mask = as_stack("atten_mask", args.tensor("atten_mask"), -4, x);
    const c10::SymInt windows = mask.sym_size(0);
    TORCH_CHECK(x.dim() == 5 ? x.sym_size(1) == windows || windows == 1
                             : windows > 0 && x.sym_size(0) % windows == 0,
                "atten_mask has ", windows, " windows, which does not fit x of shape ",
                x.sym_sizes());
    if (x.dim() == 4) scores = scores.unflatten_symint(0, {x.sym_size(0) / windows, windows});
    scores = scores.add(mask.unsqueeze(1));
  }
  return {scores.add(bias).softmax(-1).reshape_symint(x.sym_sizes()).to(x.scalar_type())};
}

Results softmax_in_place(const Arguments& args) {
  const Tensor x = scores_in(args, "self");
  expect_writable("self", x);
  return {x.copy_(x.softmax(-1))};
}

// Turns the probabilities of `softmax(scores) @ values` into the gradient of the scores.
Results softmax_backward_in_place(const Arguments& args) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor probabilities = scores_in(args, "self");
  const Tensor grad = scores_in(args, "grad_output");
  const Tensor values = scores_in(args, "values");
  expect_writable("self", probabilities);
  expect_dims("values", values, 2, kMostDims);
  TORCH_CHECK(grad.sym_size(-1) == values.sym_size(-1),
              "grad_output and values must have one last ", "dimension, but have shapes ",
              grad.sym_sizes(), " and ", values.sym_sizes());
  const Tensor product = grad.to(at::kFloat).matmul(values.to(at::kFloat).mT());
  expect_shape("self", probabilities, product.sym_sizes());
  return {probabilities.copy_(softmax_backward(product, probabilities))};
}

// Keeps the k largest logits of a row with their ties. Of those it keeps the fewest whose
// probabilities reach p, and at least one. The others become -inf.
Results top_k_top_p(const Arguments& args) {
  constexpr double kDropped = -std::numeric_limits<double>::infinity();
  const Tensor logits = scores_in(args, "logits");
  const Tensor p = args.tensor("p");
  const Tensor k = args.tensor("k");
  expect_dims("logits", logits, 2);
  expect_floating("p", p);
  expect_shape("p", p, {logits.sym_size(0)});
  expect_index_dtype("k", k);
  expect_shape("k", k, {logits.sym_size(0)});
  const Tensor result = logits.clone(at::MemoryFormat::Contiguous);
  if (args.are_fake()) return {result};
  const std::vector<int64_t> counts = read_integers("k", k, 1, logits.size(1));
  if (logits.numel() == 0) return {result};

  if (k.defined()) {
    const Tensor largest = std::get<0>(logits.topk(std::ranges::max(counts)));
    result.masked_fill_(logits.lt(largest.gather(1, k.to(at::kLong).sub(1).unsqueeze(1))),
                        kDropped);
  }
  if (p.defined()) {
    const auto [ascending, order] = result.sort(/*stable=*/true, /*dim=*/1, /*descending=*/false);
    const Tensor mass = ascending.softmax(1, at::kFloat).cumsum(1);
    const Tensor dropped = mass.le(p.to(at::kFloat).neg().add(1).unsqueeze(1));
    dropped.select(1, -1).fill_(false);
    result.scatter_(1, order, ascending.masked_fill(dropped, kDropped));
  }
  return {result};
}

const Registration registration{
    {.schema = "npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, "
               "bool fixed_triu_mask=False) -> Tensor",
     .body = scaled_masked_softmax,
     .composite = true,
     .notes =
         "A masked score becomes -10000. `fixed_triu_mask` puts a causal mask in place of `mask`"},
    {.schema = "npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, "
               "Scalar scale, bool fixed_triu_mask) -> Tensor",
     .body = scaled_masked_softmax_backward,
     .composite = true},
    {.schema = "npu_masked_softmax_with_rel_pos_bias(Tensor x, Tensor? atten_mask, "
               "Tensor relative_pos_bias, float scale_value=1.0, int inner_precision_mode=0) "
               "-> Tensor",
     .body = softmax_with_position_bias,
     .composite = true,
     .notes = "The mask is added, one for each window"},
    {.schema = "npu_attn_softmax_(Tensor(a!) self) -> Tensor(a!)",
     .body = softmax_in_place,
     .composite = true,
     .notes = "Takes a temporary of the size of `self`"},
    {.schema = "npu_attn_softmax_backward_(Tensor(a!) self, Tensor grad_output, Tensor values) "
               "-> Tensor(a!)",
     .body = softmax_backward_in_place,
     .composite = true,
     .notes = "Takes two temporaries of the size of `self`, in fp32"},
    {.schema = "npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor",
     .body = top_k_top_p,
     .notes = "`k` runs from 1 to the length of a row, and ties with the k-th logit are kept"},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
