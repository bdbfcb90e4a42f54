// One product or a batch of them, with quantisation, permutation or accumulation fused in.
#include <ATen/ExpandUtils.h>

#include "kernels/gemm.h"
#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/products/product.h"
#include "ops/npu/quant/quantization.h"
#include "ops/shared/tensors.h"

namespace softnpu::ops::THIS_FILE {
namespace {

using Shape = std::vector<c10::SymInt>;

// Of x @ weight, whose leading dimensions broadcast.
Shape product_shape(const Tensor& x, const Tensor& weight) {
  Shape shape = at::infer_size_symint(x.sym_sizes().slice(0, x.dim() - 2),
                                      weight.sym_sizes().slice(0, weight.dim() - 2));
  shape.insert(shape.end(), {x.sym_size(-2), weight.sym_size(-1)});
  return shape;
}

// Operands broadcast to the contiguous `out`, and `token_scale` has a value for each of its rows.
// The layer's tensors of three dimensions have one matrix for each of the batch.
void multiply_batch(Product whole) {
  const Tensor& out = whole.out;
  Projection& layer = whole.layer;
  if (out.numel() == 0) return;
  const auto is_batched = [](const Tensor& part) { return part.defined() && part.dim() > 2; };
  if (!is_batched(layer.weight) && !is_batched(layer.bias) && !is_batched(layer.sum_bias))
    return multiply({{{as_rows(whole.x), layer, as_rows(out), whole.token_scale}}});

  const int64_t rows = out.size(-2);
  const int64_t count = out.numel() / rows / out.size(-1);
  const auto flattened = [&](const Tensor& operand) {
    std::vector<int64_t> shape = out.sizes().vec();
    std::copy_n(operand.sizes().end() - 2, 2, shape.end() - 2);
    return operand.expand(shape).reshape({count, operand.size(-2), operand.size(-1)});
  };
  layer.weight = flattened(layer.weight);
  std::vector<int64_t> ends(count);
  for (int64_t i = 0; i < count; ++i) ends[i] = (i + 1) * rows;
  multiply_by_experts({as_rows(flattened(whole.x)), layer, as_rows(out), whole.token_scale}, ends);
}

// Fills a new result of `dtype`, through fp32 if that is int8.
Tensor batch_result(const Arguments& args, Product whole, at::ScalarType dtype) {
  const Shape shape = product_shape(whole.x, whole.layer.weight);
  if (args.are_fake()) return new_result(whole.x, shape, dtype);
  whole.out = new_result(whole.x, shape, dtype == at::kChar ? at::kFloat : dtype);
  multiply_batch(whole);
  return dtype == at::kChar ? round_to(whole.out, dtype) : whole.out;
}

// Rows of the weight that share a scale; 0 leaves that to the scale's shape.
int64_t read_depth_group(const Arguments& args) {
  const std::vector<int64_t> sizes = args.integers("group_sizes");
  if (sizes.empty()) return 0;
  TORCH_CHECK(sizes.size() == 3 && std::ranges::min(sizes) >= 0,
              "group_sizes must be three sizes, for m, n and k, but got ", sizes);
  TORCH_CHECK_NOT_IMPLEMENTED(sizes[0] <= 1 && sizes[1] <= 1,
                              "group_sizes can only group k, but got ", sizes);
  return sizes[2];
}

void set_batch_bias(Projection& layer, const Tensor& bias, const Tensor& x, const Shape& result) {
  if (!bias.defined() || bias.dim() != 3) return layer.set_bias("bias", bias, x);
  TORCH_CHECK(result.size() == 3, "a bias of 3 dimensions needs such a result, but that has shape ",
              result);
  Projection stack{.weight = layer.weight.expand_symint({result[0], -1, -1}), .stacked = true};
  stack.set_bias("bias", bias, x);
  layer.bias = stack.bias;
  layer.sum_bias = stack.sum_bias;
}

// The meaning of `offset` follows from the other arguments.
void set_offset(Projection& layer, const Arguments& args, at::ScalarType dtype) {
  const Tensor offset = args.tensor("offset");
  const Tensor scale = args.tensor("scale");
  expect_floating("offset", offset);
  if (!offset.defined()) {
    if (dtype == at::kChar && is_encoded_scale(scale) && !layer.bias.defined())
      layer.bias = layer.per_column("scale", decode_offset(scale));
  } else if (args.tensor("x1").scalar_type() == at::kChar &&
             args.tensor("x2").scalar_type() == at::kInt) {
    layer.set_assist("offset", offset);
  } else if (scale.dim() == 2 && offset.dim() == 2) {
    layer.set_zero("offset", offset.neg());
  } else {
    TORCH_CHECK(!layer.bias.defined(), "offset cannot be given with a floating bias");
    layer.bias = layer.per_column("offset", offset);
  }
}

Tensor read_batch_token_scales(const Arguments& args, const Shape& result) {
  Tensor scales = args.tensor("pertoken_scale");
  if (!scales.defined()) return scales;
  const auto rows = c10::SymIntArrayRef(result).slice(0, result.size() - 1);
  if (scales.sym_numel() == rows.back()) scales = scales.flatten().expand_symint(rows);
  return token_scales("pertoken_scale", scales, c10::multiply_integers(rows));
}

Results quant_matmul(const Arguments& args) {
  expect_dtype("x1", args.tensor("x1"), {at::kChar, at::kInt});
  const Tensor x = plain_input("x1", args.tensor("x1"));
  Projection layer{.weight = plain_weight("x2", args.tensor("x2"), x),
                   .block = read_depth_group(args)};
  const at::ScalarType dtype = read_dtype(
      args, "output_dtype", at::kChar, {at::kChar, at::kInt, at::kFloat, at::kHalf, at::kBFloat16});
  const Shape shape = product_shape(x, layer.weight);
  layer.set_scale("scale", args.tensor("scale"), /*in_blocks=*/true);
  set_batch_bias(layer, args.tensor("bias"), x, shape);
  Tensor token_scale;
  if (dtype == at::kInt) {
    expect_dtype("with an Int result, bias", args.tensor("bias"), at::kInt);
  } else {
    set_offset(layer, args, dtype);
    token_scale = read_batch_token_scales(args, shape);
  }
  return {batch_result(args, {x, layer, {}, token_scale}, dtype)};
}

Results weight_quant_batchmatmul(const Arguments& args) {
  args.accept_hints({"inner_precise"});
  const Tensor x = args.tensor("x");
  expect_floating("x", x);
  expect_dims("x", x, 2, 8);
  expect_dtype("weight", args.tensor("weight"), {at::kChar, at::kInt});
  Projection layer{
      .weight = plain_weight("weight", args.tensor("weight"), x),
      .block = expect_between("antiquant_group_size", args.integer("antiquant_group_size"), 0,
                              std::numeric_limits<int32_t>::max())};
  layer.set_scale("antiquant_scale", args.tensor("antiquant_scale"), /*in_blocks=*/true);
  layer.set_zero("antiquant_offset", args.tensor("antiquant_offset"));
  layer.set_bias("bias", args.tensor("bias"), x);
  const Tensor given_scale = args.tensor("quant_scale");
  if (!given_scale.defined()) return {batch_result(args, {x, layer}, x.scalar_type())};

  Projection last{layer.weight};
  last.set_scale("quant_scale", given_scale);
  Tensor offset = args.tensor("quant_offset");
  expect_floating("quant_offset", offset);
  if (!offset.defined() && is_encoded_scale(given_scale)) offset = decode_offset(given_scale);
  offset = last.per_column("quant_offset", offset);
  return {
      quantize(batch_result(args, {x, layer}, at::kFloat), Scaling::multiply, last.scale, offset)};
}

// `allowed` starts with the default.
std::vector<int64_t> read_permutation(const Arguments& args, std::string_view name,
                                      const std::vector<std::vector<int64_t>>& allowed) {
  if (!args.has(name)) return allowed[0];
  std::vector<int64_t> order = args.integers(name);
  TORCH_CHECK(std::ranges::count(allowed, order) > 0, name, " must be ",
              at::IntArrayRef(allowed[0]),
              allowed.size() > 1 ? c10::str(" or ", at::IntArrayRef(allowed[1])) : "", ", but got ",
              at::IntArrayRef(order));
  return order;
}

Results transpose_batchmatmul(const Arguments& args) {
  expect_floating("input", args.tensor("input"));
  expect_dims("input", args.tensor("input"), 3);
  expect_dims("weight", args.tensor("weight"), 3);
  const Tensor x =
      args.tensor("input").permute(read_permutation(args, "perm_x1", {{0, 1, 2}, {1, 0, 2}}));
  const Tensor weight =
      args.tensor("weight").permute(read_permutation(args, "perm_x2", {{0, 1, 2}, {0, 2, 1}}));
  read_permutation(args, "perm_y", {{1, 0, 2}});
  expect_dtype("weight", weight, x.scalar_type());
  const c10::SymInt batch = x.sym_size(0);
  const c10::SymInt cols = weight.sym_size(2);
  expect_shape("after perm_x2, weight", weight, {batch, x.sym_size(2), cols});
  const Tensor scale = args.tensor("scale");
  const int64_t parts = args.integer("batch_split_factor", 1);
  TORCH_CHECK(parts == 1 || (parts > 1 && batch * cols % parts == 0 && !scale.defined()),
              "batch_split_factor must divide ", batch * cols, ", and be 1 with a scale, but got ",
              parts);

  const Tensor out =
      new_result(x, {x.sym_size(1), batch, cols}, scale.defined() ? at::kFloat : x.scalar_type());
  if (!args.are_fake()) {
    std::vector<Product> products;
    products.reserve(x.size(0));
    for (int64_t i = 0; i < x.size(0); ++i)
      products.push_back({x[i], {weight[i]}, out.select(1, i)});
    multiply(products);
  }
  if (parts == 1 && !scale.defined()) return {out};
  const Tensor rows = out.flatten(1);
  if (parts > 1)
    return {rows.unflatten_symint(1, {parts, batch * cols / parts}).transpose(0, 1).contiguous()};
  Projection last{rows};
  last.set_scale("scale", scale);
  const Tensor offset = is_encoded_scale(scale) ? decode_offset(scale) : Tensor();
  return {quantize(rows.unsqueeze(1), Scaling::multiply, last.scale, offset)};
}

// C += x.T @ weight, as when a weight's gradient is accumulated in fp32.
Results matmul_add_fp32(const Arguments& args) {
  const Tensor x = args.tensor("x");
  const Tensor weight = args.tensor("weight");
  const Tensor sums = args.tensor("C");
  expect_floating("x", x);
  expect_dims("x", x, 2);
  expect_dtype("weight", weight, x.scalar_type());
  expect_dims("weight", weight, 2);
  expect_shape("weight", weight, {x.sym_size(0), weight.sym_size(1)});
  expect_dtype("C", sums, at::kFloat);
  expect_shape("C", sums, {x.sym_size(1), weight.sym_size(1)});
  expect_writable("C", sums);
  if (args.are_fake()) return {};
  const auto apart = [&](const Tensor& operand) {
    return operand.is_alias_of(sums) ? operand.clone() : operand;
  };
  const Tensor left = apart(x);
  const Tensor right = apart(weight);
  const kernels::Matrix out = output_matrix(sums);
  kernels::grouped_gemm({{{input_matrix(left).transposed(), input_matrix(right), out, out}}});
  return {};
}

const Registration registration{
    {.schema = "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, "
               "Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? "
               "x1_dtype=None, int? x2_dtype=None, int? pertoken_scale_dtype=None, int? "
               "scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
     .body = quant_matmul,
     .notes =
         "Also int8 and int32 results; the latter is not scaled. Sums are exact with a scale for "
         "each column, and in fp32 with groups or an int4 offset. `group_sizes` groups k only"},
    {.schema = "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, "
               "Tensor? antiquant_offset=None, Tensor? quant_scale=None, Tensor? "
               "quant_offset=None, Tensor? bias=None, int antiquant_group_size=0, int "
               "inner_precise=0, int? weight_dtype=None) -> Tensor",
     .body = weight_quant_batchmatmul,
     .notes = "The weight is dequantised on each call: in fp16 if its scale is, as on the chip, "
              "and else in fp32. The other weight-only modes do the same"},
    {.schema = "npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None, "
               "Tensor? scale=None, int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, "
               "int? batch_split_factor=1) -> Tensor",
     .body = transpose_batchmatmul,
     .notes = "With `scale`, the result is int8"},
    {.schema = "_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()",
     .body = matmul_add_fp32,
     .namespaces = {"npu", "atb"},
     .notes = "Adds `x.T @ weight` to `C`"},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
