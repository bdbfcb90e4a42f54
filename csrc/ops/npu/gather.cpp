// Taking slices by index, and the sums that are the gradients of taking or repeating them.
#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/repeat_interleave.h>
#include <ATen/ops/zeros.h>

#include <numeric>

#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/shared/tensors.h"

namespace softnpu::ops::THIS_FILE {
namespace {

using Shape = std::vector<c10::SymInt>;

// Adds each slice of `slices` along `dim` to the slice of a tensor of zeros that `index` names.
Tensor sum_slices(const Tensor& slices, int64_t dim, const Tensor& index,
                  const c10::SymInt& count) {
  Shape shape = slices.sym_sizes().vec();
  shape[dim] = count;
  const Tensor wide = widened(slices);
  return at::zeros_symint(shape, wide.options())
      .index_add_(dim, index, wide)
      .to(slices.scalar_type());
}

Results gather(const Arguments& args) {
  const Tensor x = args.tensor("input");
  const Tensor index = args.tensor("index");
  TORCH_CHECK(x.dim() > 0, "input must have a dimension to index, but has none");
  expect_index_dtype("index", index);
  if (!args.are_fake()) read_integers("index", index, 0, x.size(0) - 1);
  Shape shape = index.sym_sizes().vec();
  shape.insert(shape.end(), x.sym_sizes().begin() + 1, x.sym_sizes().end());
  if (args.are_fake()) return {at::empty_symint(shape, x.options())};
  return {x.index_select(0, index.flatten()).contiguous().view_symint(shape)};
}

void gather_gradient(Backward& pass) {
  const Tensor x = pass.arguments().tensor("input");
  const Tensor index = pass.arguments().tensor("index").flatten();
  Shape shape = x.sym_sizes().vec();
  shape[0] = index.sym_size(0);
  pass.set("input", sum_slices(pass.grad(0).reshape_symint(shape), 0, index, x.sym_size(0)));
}

// The gradient of a tensor that was repeated along `dim`, where it had `length` slices.
struct Repeated {
  Tensor grad;
  int64_t dim;
  c10::SymInt length;
};

// Without `dim`, repeat_interleave flattens its input.
Repeated repeated(const Arguments& args) {
  const Tensor x = args.tensor("self");
  const Tensor grad = args.tensor("grad");
  expect_dtype("grad", grad, {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble});
  Shape shape = args.has("dim") && x.dim() > 0 ? x.sym_sizes().vec() : Shape{x.sym_numel()};
  const int64_t dims = std::ssize(shape);
  const int64_t dim =
      (expect_between("dim", args.integer("dim", 0), -dims, dims - 1) + dims) % dims;
  expect_dims("grad", grad, dims);
  c10::SymInt length = std::exchange(shape[dim], grad.sym_size(dim));
  expect_shape("grad", grad, shape);
  return {grad, dim, std::move(length)};
}

Results repeat_evenly_backward(const Arguments& args) {
  const auto [grad, dim, length] = repeated(args);
  const c10::SymInt repeats = args["repeats"].toSymInt();
  const c10::SymInt slices = grad.sym_size(dim);
  // By division, since the product may overflow.
  TORCH_CHECK(repeats > 0 ? slices % repeats == 0 && slices / repeats == length
                          : repeats == 0 && slices == 0,
              "repeats must turn ", length, " slices into the ", slices, " of grad, but got ",
              repeats);
  const Tensor sums = grad.unflatten_symint(dim, {length, repeats})
                          .sum(dim + 1, /*keepdim=*/false, at::toOpMathType(grad.scalar_type()));
  return {sums.to(grad.scalar_type()).reshape_symint(args.tensor("self").sym_sizes())};
}

Results repeat_backward(const Arguments& args) {
  const auto [grad, dim, length] = repeated(args);
  const Tensor x = args.tensor("self");
  const Tensor repeats = args.tensor("repeats");
  expect_index_dtype("repeats", repeats);
  expect_dims("repeats", repeats, 0, 1);
  if (repeats.sym_numel() != 1) expect_shape("repeats", repeats, {length});
  if (args.are_fake()) return {at::empty_symint(x.sym_sizes(), grad.options())};

  const Tensor each = repeats.expand_symint({length});
  const std::vector<int64_t> counts = read_integers("repeats", each, 0, grad.size(dim));
  const int64_t total = std::accumulate(counts.begin(), counts.end(), int64_t{0});
  TORCH_CHECK(total == grad.size(dim), "repeats must add up to the ", grad.size(dim),
              " slices of grad, but add up to ", total);
  const Tensor sources = at::repeat_interleave(each);
  return {sum_slices(grad, dim, sources, length).view(x.sizes())};
}

const Registration registration{
    {.schema = "npu_gather_sparse_index(Tensor input, Tensor index) -> Tensor",
     .body = gather,
     .gradient = {.formula = gather_gradient,
                  .inputs = {"input"},
                  .saved_inputs = {"input", "index"}},
     .effects = {.partial = {"input"}},
     .notes = "Every other dtype too. A negative index is an error"},
    {.schema = "repeat_interleave_backward_int(Tensor grad, Tensor self, SymInt repeats, "
               "int? dim=None) -> Tensor",
     .body = repeat_evenly_backward,
     .composite = true,
     .effects = {.shape_only = {"self"}}},
    {.schema = "repeat_interleave_backward_tensor(Tensor grad, Tensor self, Tensor repeats, "
               "int? dim=None) -> Tensor",
     .body = repeat_backward,
     .effects = {.shape_only = {"self"}}},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
