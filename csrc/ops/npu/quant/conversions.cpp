// Operators that convert between floats and quantised integers, or prepare their parameters.
#include <ATen/ExpandUtils.h>

#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/quant/quantization.h"

namespace softnpu::ops::THIS_FILE {
namespace {

Tensor floating_argument(const Arguments& args, std::string_view name) {
  Tensor tensor = args.tensor(name);
  expect_floating(name, tensor);
  return tensor;
}

void expect_broadcasts(std::string_view name, const Tensor& parameter, const Tensor& x) {
  TORCH_CHECK(!parameter.defined() || at::is_expandable_to(parameter.sym_sizes(), x.sym_sizes()),
              name, " must broadcast to ", x.sym_sizes(), ", but has shape ",
              parameter.sym_sizes());
}

// The scales [groups, width] of each row of x, in x's shape. group_index says where groups end.
Tensor scales_by_group(const Arguments& args, std::string_view name, const Tensor& x) {
  const Tensor scales = floating_argument(args, name);
  const Tensor group_index = args.tensor("group_index");
  expect_dims("group_index", group_index, 1);
  expect_shape(name, scales, {group_index.sym_size(0), x.sym_size(-1)});
  if (args.are_fake()) return x;

  const int64_t rows = c10::multiply_integers(x.sizes().slice(0, x.dim() - 1));
  const auto ends = read_group_ends("group_index", group_index, GroupList::cumulative, rows);
  const int64_t covered = ends.empty() ? 0 : ends.back();
  TORCH_CHECK(covered == rows, "group_index must end with the number of rows, ", rows,
              ", but ends with ", covered);
  return scales.index_select(0, group_of_each_row(ends, rows, x.device())).view(x.sizes());
}

Tensor smoothed_input(const Arguments& args) {
  Tensor x = floating_argument(args, "input");
  expect_dims("input", x, 1, 8);
  if (!args.has("smooth_scales")) return x;
  if (args.has("group_index"))
    return x.to(at::kFloat).mul(scales_by_group(args, "smooth_scales", x));
  const Tensor scales = floating_argument(args, "smooth_scales");
  expect_shape("smooth_scales", scales, {x.sym_size(-1)});
  return x.to(at::kFloat).mul(scales);
}

Quantized quantize_dynamically(const Arguments& args,
                               Quantized (*per_token)(const Tensor&, at::ScalarType)) {
  const at::ScalarType dtype = read_dtype(args, "dst_type", at::kChar, {at::kChar, kInt4});
  const bool as_one_token =
      expect_one_of("quant_mode", args.text("quant_mode"), {"pertoken", "pertensor"}) == 1;
  const Tensor x = smoothed_input(args);
  if (!as_one_token) return per_token(x, dtype);

  Quantized result = per_token(x.flatten().unsqueeze(0), dtype);
  const Tensor values = dtype == kInt4 ? unpack_int4(result.values) : result.values;
  result.values = dtype == kInt4 ? pack_int4(values.view_as(x)) : values.view_as(x);
  return result;
}

Results dynamic_quant(const Arguments& args) {
  const Quantized result = quantize_dynamically(args, quantize_per_token);
  return {result.values, result.scale};
}

Results dynamic_quant_asymmetric(const Arguments& args) {
  const Quantized result = quantize_dynamically(args, quantize_per_token_asymmetric);
  return {result.values, result.scale, result.offset};
}

Results static_quant(const Arguments& args) {
  const Tensor x = floating_argument(args, "self");
  const bool divides = args.flag("div_mode");
  at::ScalarType dtype =
      read_dtype(args, "dtype", at::kChar, {at::kChar, at::kByte, at::kInt, kInt4});
  int64_t axis = args.integer("axis");
  // The chip's multiplying kernel counts axes from the end only, and takes int32 for packed int4.
  if (!divides) axis = std::min<int64_t>(axis, -1);
  if (!divides && dtype == at::kInt) dtype = kInt4;

  const auto parameter = [&](std::string_view name, const Tensor& given) {
    if (!given.defined() || given.dim() <= 1) return along_axis(name, given, x, axis);
    expect_broadcasts(name, given, x);
    return given;
  };
  const Tensor scales = parameter("scales", floating_argument(args, "scales"));
  const Tensor zero_points = parameter("zero_points", args.tensor("zero_points"));
  return {quantize(x, divides ? Scaling::divide : Scaling::multiply, scales, zero_points, dtype)};
}

Results group_quant(const Arguments& args) {
  const Tensor x = floating_argument(args, "x");
  const Tensor offset = floating_argument(args, "offset");
  expect_dims("x", x, 2);
  const at::ScalarType dtype = read_dtype(args, "dst_dtype", at::kChar, {at::kChar, kInt4});
  return {quantize(x, Scaling::multiply, scales_by_group(args, "scale", x),
                   along_axis("offset", offset, x, -1), dtype)};
}

Results quantize_into(const Arguments& args) {
  const Tensor x = floating_argument(args, "x");
  const Tensor scale = floating_argument(args, "scale");
  const Tensor zero_point = args.tensor("zero_point");
  const Tensor y = args.tensor("y");
  expect_broadcasts("scale", scale, x);
  expect_dtype("y", y, at::kChar);
  expect_shape("y", y, x.sym_sizes());
  expect_writable("y", y);

  // Unlike npu_quantize, it rounds before it adds, which decides ties differently.
  const Tensor steps = x.to(at::kFloat).div(scale).round_();
  if (zero_point.sym_numel() != 0) {
    expect_broadcasts("zero_point", zero_point, x);
    steps.add_(zero_point);
  }
  y.copy_(round_to(steps, at::kChar));
  return {};
}

Results anti_quant(const Arguments& args) {
  const Tensor given = args.tensor("x");
  expect_dtype("x", given, {at::kChar, at::kInt});
  const at::ScalarType source = given.scalar_type() == at::kInt ? kInt4 : at::kChar;
  read_dtype(args, "src_dtype", source, source);
  const at::ScalarType dtype =
      read_dtype(args, "dst_dtype", at::kHalf, {at::kFloat, at::kHalf, at::kBFloat16});

  const Tensor x = (source == kInt4 ? unpack_int4(given) : given).to(at::kFloat);
  const Tensor scale = along_axis("scale", floating_argument(args, "scale"), x, -1);
  const Tensor offset = along_axis("offset", floating_argument(args, "offset"), x, -1);
  if (offset.defined()) x.add_(offset);
  return {x.mul_(scale).to(dtype).contiguous()};
}

// Rounds the top 19 bits to nearest, ties to even. The others are left unspecified.
Tensor round_to_19_bits(const Tensor& scale) {
  const Tensor bits = scale.view(at::kInt);
  return bits.add(bits.bitwise_right_shift(13).bitwise_and(1)).add(0xFFF).view(at::kFloat);
}

Results trans_quant_param(const Arguments& args) {
  const Tensor scale = floating_argument(args, "scale").to(at::kFloat);
  const Tensor offset = floating_argument(args, "offset");
  expect_dims("scale", scale, 1, 2);
  expect_dims("offset", offset, 1, 2);
  const bool rounds = expect_between("round_mode", args.integer("round_mode", 0), 0, 1) == 1;
  if (scale.sym_numel() != 1) expect_broadcasts("offset", offset, scale);
  return {encode_scale(rounds ? round_to_19_bits(scale) : scale, offset)};
}

Results convert_weight_to_int4pack(const Arguments& args) {
  const Tensor weight = args.tensor("weight");
  expect_dtype("weight", weight, at::kInt);
  args.accept_hints({"inner_k_tiles"});
  return {pack_int4(weight)};
}

Results dtype_cast(const Arguments& args) {
  const Tensor x = args.tensor("self");
  read_dtype(args, "input_dtype", x.scalar_type(), x.scalar_type());
  const at::ScalarType dtype = decode_dtype("dtype", args.integer("dtype"));
  TORCH_CHECK_NOT_IMPLEMENTED(!c10::isQIntType(dtype), "dtype ", dtype, " is not supported");
  return {x.to(dtype, /*non_blocking=*/false, /*copy=*/true)};
}

const Registration registration{
    {.schema = "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? "
               "group_index=None, int? dst_type=None, str quant_mode='pertoken', float "
               "dst_type_max=0.0) -> (Tensor, Tensor)",
     .body = dynamic_quant,
     .notes =
         "To int8 or int4, per token or per tensor; not per channel. A row of zeros has scale 0"},
    {.schema = "npu_dynamic_quant_asymmetric(Tensor input, *, Tensor? smooth_scales=None, Tensor? "
               "group_index=None, int? dst_type=None, str quant_mode='pertoken', float "
               "dst_type_max=0.0) -> (Tensor, Tensor, Tensor)",
     .body = dynamic_quant_asymmetric,
     .notes = "The modes of `npu_dynamic_quant`. A constant row has scale 1"},
    {.schema = "npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int "
               "axis=1, bool div_mode=True) -> Tensor",
     .body = static_quant,
     .notes = "To int8, uint8, int32 or int4. With `div_mode=False`, as on the chip, an `axis` "
              "above -2 means the last and int32 means int4"},
    {.schema = "npu_group_quant(Tensor x, Tensor scale, Tensor group_index, *, Tensor? "
               "offset=None, ScalarType? dst_dtype=None) -> Tensor",
     .body = group_quant,
     .notes = "To int8 or int4"},
    {.schema =
         "_npu_quantize_per_tensor(Tensor x, Tensor scale, Tensor zero_point, Tensor(a!) y) -> ()",
     .body = quantize_into,
     .namespaces = {"npu", "atb"},
     .notes = "Rounds before it adds the zero point, which may be empty. No limit of 8 dimensions"},
    {.schema = "npu_anti_quant(Tensor x, Tensor scale, *, Tensor? offset=None, int? "
               "dst_dtype=None, int? src_dtype=None) -> Tensor",
     .body = anti_quant,
     .notes = "From int8 or int4; the dtypes are those of the scale and the result"},
    {.schema =
         "npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor",
     .body = trans_quant_param,
     .notes = "The chip's bit layout, so a scale keeps 19 bits"},
    {.schema = "npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor",
     .body = convert_weight_to_int4pack,
     .notes = "Keeps each value's low four bits. The result is never in the NZ format"},
    {.schema = "npu_dtype_cast(Tensor self, int dtype, int? input_dtype=None) -> Tensor",
     .body = dtype_cast,
     .composite = true,
     .notes = "Any ordinary dtype; not int4. Always a copy"},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
