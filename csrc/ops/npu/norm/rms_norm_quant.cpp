// RMS norm of a sum, quantised in up to two ways. Nothing is rounded before that.
#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/norm/norm.h"
#include "ops/npu/quant/quantization.h"

namespace softnpu::ops::THIS_FILE {
namespace {

// The norm in fp32, and the sum in the inputs' dtype.
std::pair<Tensor, Tensor> normalized_sum(const Arguments& args) {
  Norm norm = read_add_rms_norm(args);
  norm.out = empty_shaped_like(norm.input, at::kFloat);
  norm.sum = empty_shaped_like(norm.input, at::kFloat);
  normalize(norm);
  return {norm.out, norm.sum.to(norm.input.scalar_type())};
}

// Of gamma's shape, or one number for all channels.
Tensor read_per_channel(const Arguments& args, const std::string& name,
                        at::ArrayRef<at::ScalarType> dtypes) {
  Tensor tensor = args.tensor(name);
  expect_dtype(name, tensor, dtypes);
  if (tensor.defined() && (tensor.dim() != 1 || tensor.sym_size(0) != 1))
    expect_shape(name, tensor, args.tensor("gamma").sym_sizes());
  return tensor;
}

Results add_rms_norm_quant(const Arguments& args) {
  const at::ScalarType dtype = read_dtype(args, "dst_type", at::kChar, {at::kChar});
  const Scaling scaling = args.flag("div_mode") ? Scaling::divide : Scaling::multiply;
  const auto [normal, sum] = normalized_sum(args);
  const auto branch = [&](const Tensor& y, const std::string& number) {
    if (!args.has("scales" + number)) return empty_shaped_like(y, dtype).zero_();
    return quantize(
        y, scaling,
        read_per_channel(args, "scales" + number, {at::kFloat, at::kHalf, at::kBFloat16}),
        read_per_channel(args, "zero_points" + number,
                         {at::kInt, at::kFloat, at::kHalf, at::kBFloat16}),
        dtype);
  };
  return {branch(normal, "1"), branch(normal, "2"), sum};
}

std::array<bool, 2> wanted_branches(const Arguments& args) {
  if (!args.has("output_mask") || args["output_mask"].toListRef().empty())
    return {true, args.has("smooth_scale1") && args.has("smooth_scale2")};
  const c10::List<bool> mask = args["output_mask"].toBoolList();
  TORCH_CHECK(mask.size() == 2 && (mask.get(0) || mask.get(1)),
              "output_mask must be two flags, at least one of them true, but got ",
              args["output_mask"]);
  return {mask.get(0), mask.get(1)};
}

Results add_rms_norm_dynamic_quant(const Arguments& args) {
  const at::ScalarType dtype = read_dtype(args, "y_dtype", at::kChar, {at::kChar, kInt4});
  const std::array<bool, 2> wanted = wanted_branches(args);
  const auto [normal, sum] = normalized_sum(args);
  const auto branch = [&](const Tensor& y, bool is_wanted, std::string_view smoothing_name) {
    if (!is_wanted) {
      return Quantized{y.new_empty({0}, dtype == kInt4 ? at::kInt : dtype), y.new_empty({0})};
    }
    const Tensor smoothing = read_like_gamma(args, smoothing_name);
    return quantize_per_token(smoothing.defined() ? y.mul(smoothing) : y, dtype);
  };
  const Quantized first = branch(normal, wanted[0], "smooth_scale1");
  const Quantized second = branch(normal, wanted[1], "smooth_scale2");
  return {first.values, second.values, sum, first.scale, second.scale};
}

const Registration registration{
    {.schema = "npu_add_rms_norm_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1, "
               "Tensor? zero_points1, Tensor? beta=None, Tensor? scales2=None, "
               "Tensor? zero_points2=None, *, int axis=-1, float epsilon=1e-06, "
               "bool div_mode=True, int? dst_type=None) -> (Tensor, Tensor, Tensor)",
     .body = add_rms_norm_quant,
     .notes = "To int8 only. Without `scales2` the second result is zeros"},
    {.schema = "npu_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, *, "
               "Tensor? smooth_scale1=None, Tensor? smooth_scale2=None, Tensor? beta=None, "
               "float epsilon=1e-6, bool[2]? output_mask=None, int? y_dtype=None) "
               "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
     .body = add_rms_norm_dynamic_quant,
     .notes = "To int8 or int4. Results that are masked out have shape `[0]`"},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
