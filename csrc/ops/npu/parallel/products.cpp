// Tensor parallelism: a matrix product with the collective that comes before or after it.
#include "distributed/communicator.h"
#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/products/product.h"
#include "ops/npu/quant/quantization.h"

namespace softnpu::ops::THIS_FILE {
namespace {

// All but `times` and `group` work on fake tensors.
struct ParallelProduct {
  explicit ParallelProduct(const Arguments& args)
      : args(args),
        x(args.tensor("self")),
        ranks(expect_between("world_size", args.integer("world_size"), 1, INT32_MAX)),
        dtype(x.scalar_type()) {
    args.accept_hints({"comm_turn", "comm_mode"});
    expect_dtype("self", x, {at::kFloat, at::kHalf, at::kBFloat16, at::kChar});
    expect_dims("self", x, 2);
    layer.weight = args.tensor("x2");
    expect_dtype("x2", layer.weight, dtype);
    expect_dims("x2", layer.weight, 2);
    expect_shape("x2", layer.weight, {x.sym_size(1), layer.cols()});
    layer.set_bias("bias", args.tensor("bias"), x);
    if (dtype != at::kChar) return;
    const Tensor scale = args["x2_scale"].toTensor();
    layer.set_scale("x2_scale", scale);
    token_scale = token_scales("x1_scale", args.tensor("x1_scale"), x.sym_size(0));
    const at::ScalarType usual = is_encoded_scale(scale) ? at::kHalf : at::kBFloat16;
    dtype = read_dtype(args, "output_dtype", usual, {at::kHalf, at::kBFloat16});
  }

  distributed::Communicator group() const {
    const distributed::Communicator named(args.text("hcom"));
    expect_between("world_size", ranks, named.size(), named.size());
    args.refuse_unread();
    return named;
  }

  // In fp32, so that the sum over the ranks is rounded once.
  Tensor times(const Tensor& rows, const Tensor& scales) const {
    Tensor out = new_result(rows, {rows.size(0), layer.cols()}, at::kFloat);
    multiply(std::array{Product{rows, layer, out, scales}});
    return out;
  }

  const Arguments& args;
  Tensor x;
  int64_t ranks;
  at::ScalarType dtype;  // of the result
  Projection layer;
  Tensor token_scale;
};

Results multiply_and_scatter(const Arguments& args) {
  const ParallelProduct product(args);
  expect_one_of("reduce_op", args.text("reduce_op"), {"sum"});
  const c10::SymInt rows = product.x.sym_size(0);
  TORCH_CHECK(rows % product.ranks == 0, "world_size must divide the ", rows,
              " rows of self, but is ", product.ranks);
  const Tensor out =
      new_result(product.x, {rows / product.ranks, product.layer.cols()}, product.dtype);
  if (args.are_fake()) return {out};
  return {
      out.copy_(product.group().sum_and_scatter(product.times(product.x, product.token_scale)))};
}

Results gather_and_multiply(const Arguments& args) {
  const ParallelProduct product(args);
  const Tensor& x = product.x;
  const bool wants_rows = args.flag("gather_output");
  const c10::SymInt rows = x.sym_size(0) * product.ranks;
  if (args.are_fake())
    return {new_result(x, {rows, product.layer.cols()}, product.dtype),
            wants_rows ? x.new_empty_symint({rows, x.sym_size(1)}) : x.new_empty({0})};
  const distributed::Communicator group = product.group();
  const Tensor gathered = group.gather(x);
  const Tensor scales =
      product.token_scale.defined() ? group.gather(product.token_scale) : Tensor();
  return {product.times(gathered, scales).to(product.dtype),
          wants_rows ? gathered : x.new_empty({0})};
}

const Registration registration{
    {.schema =
         "npu_mm_reduce_scatter_base(Tensor self, Tensor x2, str hcom, int world_size, *, str "
         "reduce_op='sum', Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int "
         "comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None) -> Tensor",
     .body = multiply_and_scatter,
     .notes = "Each rank adds `bias` before the sum"},
    {.schema = "npu_all_gather_base_mm(Tensor self, Tensor x2, str hcom, int world_size, *, "
               "Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int "
               "gather_index=0, bool gather_output=True, int comm_turn=0, ScalarType? "
               "output_dtype=None, str? comm_mode=None) -> (Tensor, Tensor)",
     .body = gather_and_multiply},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
