// Many matrix products in one call, as a layer of experts needs.
#include <ATen/ops/empty_like.h>

#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/products/grouping.h"
#include "ops/npu/products/product.h"
#include "ops/npu/quant/quantization.h"

namespace softnpu::ops::THIS_FILE {
namespace {

using Tensors = Grouping::Tensors;

// An optional list that goes with another, item for item. Without it, the items are undefined.
Tensors list_of(const Arguments& args, std::string_view name, size_t count) {
  Tensors list = args.tensors(name);
  TORCH_CHECK(list.empty() || list.size() == count, name, " must hold ", count,
              " tensors, but holds ", list.size());
  list.resize(count);
  return list;
}

Tensors read_inputs(const Arguments& args) {
  Tensors x = args.tensors("x");
  TORCH_CHECK(!x.empty(), "x must hold a tensor");
  const at::ScalarType dtype = x[0].scalar_type();
  for (Tensor& input : x) {
    expect_dtype("x", input, dtype);
    input = plain_input("x", input);
  }
  return x;
}

Tensors read_weights(const Arguments& args, const Tensors& x) {
  Tensors weights = args.tensors("weight");
  TORCH_CHECK(!weights.empty(), "weight must hold a tensor");
  const at::ScalarType dtype = weights[0].scalar_type();
  const bool cuts_depth = args.integer("group_type", 0) == 2;
  if (cuts_depth) expect_floating("with group_type 2, x", x[0]);
  for (size_t i = 0; i < weights.size(); ++i) {
    expect_dtype("weight", weights[i], cuts_depth ? x[0].scalar_type() : dtype);
    if (!cuts_depth)
      weights[i] = plain_weight("weight", untiled(weights[i]), x[std::min(i, x.size() - 1)]);
  }
  return weights;
}

// One for each item of `weight`. It reads only the lists that the dtypes give a meaning.
std::vector<Projection> read_layers(const Arguments& args, const Tensors& weights,
                                    const Tensor& x) {
  const size_t count = weights.size();
  const bool is_quantized = !x.is_floating_point();
  const bool is_weight_only = !is_quantized && !weights[0].is_floating_point();
  const bool is_a8w4 = args.tensors("x")[0].scalar_type() == at::kChar &&
                       args.tensors("weight")[0].scalar_type() == at::kInt;
  const auto list_if = [&](bool applies, std::string_view name) {
    return applies ? list_of(args, name, count) : Tensors(count);
  };
  const std::string_view scale_name = is_quantized ? "scale" : "antiquant_scale";
  const Tensors scales = list_if(is_quantized || is_weight_only, scale_name);
  const Tensors zeros = list_if(is_weight_only, "antiquant_offset");
  const Tensors offsets = list_if(is_quantized && !is_a8w4, "offset");
  const Tensors biases = list_if(args.integer("group_type", 0) != 2, "bias");
  TORCH_CHECK(!is_weight_only || scales[0].defined(), "integer weights need antiquant_scale");

  std::vector<Projection> layers;
  for (size_t i = 0; i < count; ++i) {
    Projection& layer =
        layers.emplace_back(Projection{.weight = weights[i], .stacked = weights[i].dim() == 3});
    layer.set_scale(scale_name, scales[i], /*in_blocks=*/true);
    layer.set_zero("antiquant_offset", zeros[i]);
    is_a8w4 ? layer.set_assist("bias", biases[i]) : layer.set_bias("bias", biases[i], x);
    if (offsets[i].defined()) {
      TORCH_CHECK(!layer.bias.defined(), "offset cannot be given with a floating bias");
      expect_floating("offset", offsets[i]);
      layer.bias = layer.per_column("offset", offsets[i]);
    }
  }
  return layers;
}

at::ScalarType read_result_dtype(const Arguments& args, const Tensor& x) {
  if (x.is_floating_point())
    return read_dtype(args, "output_dtype", x.scalar_type(),
                      {at::kFloat, at::kHalf, at::kBFloat16});
  return read_dtype(args, "output_dtype", at::kChar,
                    {at::kChar, at::kInt, at::kFloat, at::kHalf, at::kBFloat16});
}

// Makes the layers' scales suit an int8 product with a result of `dtype`.
void finish_scales(const Arguments& args, at::ScalarType dtype, std::vector<Projection>& layers) {
  const Tensors scales = list_of(args, "scale", layers.size());
  for (size_t i = 0; i < layers.size(); ++i) {
    Projection& layer = layers[i];
    if (dtype == at::kInt) {
      TORCH_CHECK(!layer.bias.defined() && !layer.assist.defined(),
                  "an Int result cannot have an offset or a floating bias");
      layer.scale.reset();
      continue;
    }
    TORCH_CHECK(layer.scale.defined(), "an int8 product needs scale, unless output_dtype is Int");
    if (dtype == at::kChar && is_encoded_scale(scales[i]) && !layer.bias.defined())
      layer.bias = layer.per_column("scale", decode_offset(scales[i]));
  }
}

// Shaped so that they are cut as x is.
Tensors read_token_scales(const Arguments& args, const Tensors& x) {
  Tensors scales = list_of(args, "per_token_scale", x.size());
  if (!scales[0].defined()) return {};
  for (size_t i = 0; i < x.size(); ++i) {
    const c10::SymInt rows = c10::multiply_integers(x[i].sym_sizes().slice(0, x[i].dim() - 1));
    scales[i] = token_scales("per_token_scale", scales[i], rows).unsqueeze(1);
  }
  return scales;
}

void expect_depths_agree(const Tensors& inputs, const Tensors& weights) {
  for (size_t group = 0; group < inputs.size(); ++group) {
    TORCH_CHECK(inputs[group].size(1) == weights[group].size(0), "in group ", group,
                ", x of shape ", inputs[group].sizes(), " cannot be multiplied by weight of shape ",
                weights[group].sizes());
  }
}

void multiply_groups(const Grouping& grouping, const Tensors& x, const Tensors& weights,
                     const std::vector<Projection>& layers, const Tensors& token_scale,
                     const Tensors& results) {
  const Tensors inputs = grouping.cut_inputs(x);
  const Tensors matrices = grouping.cut_weights(weights);
  const Tensors outs = grouping.cut_results(results);
  const Tensors scales = token_scale.empty() ? Tensors() : grouping.cut_inputs(token_scale);
  expect_depths_agree(inputs, matrices);
  std::vector<Product> products;
  const auto add = [&](const Projection& layer) {
    const size_t group = products.size();
    products.push_back(
        {inputs[group], layer, outs[group], scales.empty() ? Tensor() : scales[group]});
  };
  if (grouping.cuts_depth()) {
    for (const Tensor& matrix : matrices) add({matrix});
  } else {
    for (const Projection& layer : layers) {
      for (int64_t i = 0; i < (layer.stacked ? layer.weight.size(0) : 1); ++i)
        add(outs[products.size()].numel() > 0 ? layer.expert(i) : Projection{});
    }
  }
  multiply(products);
}

Results grouped_matmul(const Arguments& args) {
  args.accept_hints({"tuning_config"});
  const Tensors x = read_inputs(args);
  const Tensors weights = read_weights(args, x);
  Grouping grouping(args, x, weights);
  std::vector<Projection> layers = read_layers(args, weights, x[0]);
  const at::ScalarType dtype = read_result_dtype(args, x[0]);
  const bool is_quantized = !x[0].is_floating_point();
  if (is_quantized) finish_scales(args, dtype, layers);
  const Tensors token_scale =
      is_quantized && dtype != at::kInt ? read_token_scales(args, x) : Tensors();
  const auto activation = Activation(
      dtype == at::kInt ? 0 : expect_between("act_type", args.integer("act_type", 0), 0, 5));
  args.refuse_unread();
  grouping.read_ranges(args);

  const bool is_staged = !args.are_fake() && (dtype == at::kChar || activation != Activation::none);
  Tensors results;
  for (const Grouping::Shape& shape : grouping.result_shapes())
    results.push_back(new_result(x[0], shape, is_staged ? at::kFloat : dtype));
  if (args.are_fake()) return {results};

  multiply_groups(grouping, x, weights, layers, token_scale, results);
  grouping.clear_rest_of_results(results);
  if (!is_staged) return {results};
  for (Tensor& result : results) {
    result = activate(result, activation);
    result = dtype == at::kChar ? round_to(result, dtype) : result.to(dtype);
  }
  return {results};
}

// Sums of the rows of each group's gradient, as lists shaped like `biases`.
Tensors bias_gradients(const Tensors& biases, const Tensors& weights, const Tensors& grads) {
  Tensors results;
  auto grad = grads.begin();
  for (size_t i = 0; i < biases.size(); ++i) {
    const int64_t experts = weights[i].dim() == 3 ? weights[i].size(0) : 1;
    const Tensor sums = new_result(biases[i], {experts, weights[i].size(-1)}, at::kFloat);
    // A product with a row of ones sums in fp32 without a widened copy.
    std::vector<Product> products;
    for (int64_t expert = 0; expert < experts; ++expert, ++grad)
      products.push_back({grad->new_ones({1, grad->size(0)}), {*grad}, sums.narrow(0, expert, 1)});
    multiply(products);
    const Tensor own = biases[i].numel() == sums.numel() ? sums : sums.sum(1);
    results.push_back(own.view(biases[i].sizes()).to(biases[i].scalar_type()));
  }
  return results;
}

// Gives gradients for x and weight if `wanted`, and for bias if that is given.
Results grouped_matmul_backward(const Arguments& args) {
  const Tensors x = read_inputs(args);
  const Tensors weights = read_weights(args, x);
  expect_floating("weight", weights[0]);
  Grouping grouping(args, x, weights);
  read_layers(args, weights, x[0]);  // for its checks of the biases
  const Tensors biases = grouping.cuts_depth() ? Tensors() : args.tensors("bias");
  const auto new_grads = [&](std::string_view flag, const Tensors& tensors,
                             at::MemoryFormat order) {
    Tensors grads;
    for (const Tensor& tensor : args.flag(flag) ? tensors : Tensors())
      grads.push_back(at::empty_like(tensor, {}, order));
    return grads;
  };
  const Tensors x_grads = new_grads("wants_x", x, at::MemoryFormat::Contiguous);
  // Weights are often transposed parameters, whose gradients are then accumulated without a copy.
  const Tensors weight_grads = new_grads("wants_weight", weights, at::MemoryFormat::Preserve);
  if (args.are_fake()) {
    Tensors bias_grads;
    for (const Tensor& bias : biases)
      bias_grads.push_back(new_result(bias, bias.sym_sizes(), bias.scalar_type()));
    return {x_grads, weight_grads, bias_grads};
  }

  grouping.read_ranges(args);
  const Tensors result_grads = args.tensors("grad");
  const std::vector<Grouping::Shape> shapes = grouping.result_shapes();
  TORCH_CHECK(result_grads.size() == shapes.size(), "grad must hold ", shapes.size(), " tensors");
  for (size_t i = 0; i < shapes.size(); ++i) {
    expect_floating("grad", result_grads[i]);
    expect_shape("grad", result_grads[i], shapes[i]);
  }
  const Tensors grads = grouping.cut_results(result_grads);
  const Tensors inputs = grouping.cut_inputs(x);
  const Tensors matrices = grouping.cut_weights(weights);
  expect_depths_agree(inputs, matrices);

  std::vector<Product> products;
  if (!x_grads.empty()) {
    const Tensors outs = grouping.cut_inputs(x_grads);
    for (size_t i = 0; i < outs.size(); ++i)
      products.push_back({grads[i], {matrices[i].t()}, outs[i]});
    grouping.clear_rest_of_inputs(x_grads);
  }
  if (!weight_grads.empty()) {
    const Tensors outs = grouping.cut_weights(weight_grads);
    for (size_t i = 0; i < outs.size(); ++i)
      products.push_back({inputs[i].t(), {grads[i]}, outs[i]});
    grouping.clear_rest_of_weights(weight_grads);
  }
  multiply(products);
  return {x_grads, weight_grads, bias_gradients(biases, weights, grads)};
}

void grouped_matmul_gradient(Backward& pass) {
  const Arguments& args = pass.arguments();
  const Tensors x = args.tensors("x");
  const Tensors weights = args.tensors("weight");
  TORCH_CHECK_NOT_IMPLEMENTED(
      weights[0].is_floating_point() && args.integer("act_type", 0) == 0,
      "npu::npu_grouped_matmul has no gradient with integer weights or with "
      "an act_type");
  Tensors grads(Grouping(args, x, weights).result_count());
  for (size_t i = 0; i < grads.size(); ++i) grads[i] = pass.grad(0, i);
  const c10::IValue list = args.has("group_list") ? args["group_list"] : c10::IValue();
  const Results results = call(
      list.isList() ? "softnpu::grouped_matmul_backward.List" : "softnpu::grouped_matmul_backward",
      {grads, x, weights, pass.wants("bias") ? args.tensors("bias") : Tensors(), list,
       args.integer("split_item", 0), args.integer("group_type", 0),
       args.integer("group_list_type", 0), pass.wants("x"), pass.wants("weight")});
  pass.set("x", results[0]);
  pass.set("weight", results[1]);
  pass.set("bias", results[2]);
}

const Gradient kGradient{.formula = grouped_matmul_gradient,
                         .inputs = {"x", "weight", "bias"},
                         .saved_inputs = {"x", "weight", "bias", "group_list"}};

const Registration registration{
    {.schema = "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? "
               "scale=None, Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? "
               "antiquant_offset=None, Tensor[]? per_token_scale=None, Tensor? group_list=None, "
               "Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None, Tensor[]? "
               "activation_quant_offset=None, int? split_item=0, int? group_type=None, int? "
               "group_list_type=0, int? act_type=0, int[]? tuning_config=None, int? "
               "output_dtype=None, int? x_dtype=None, int? weight_dtype=None, int? "
               "scale_dtype=None, int? per_token_scale_dtype=None) -> Tensor[]",
     .body = grouped_matmul,
     .gradient = kGradient,
     .notes = "Also int8, int4 and weight-only modes, which have no gradient; nor has an "
              "`act_type`. Rows after the last group are zero. An int32 result is not scaled. "
              "`group_type` 2 takes floats and no bias. int8 by int4 takes no `offset`. With "
              "`split_item` 0 or 1, a tensor `group_list` cannot be traced. bfloat16 instructions, "
              "where used, take subnormal numbers for zero"},
    {.schema =
         "npu_grouped_matmul.List(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? "
         "scale=None, Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? "
         "antiquant_offset=None, Tensor[]? per_token_scale=None, int[]? group_list=None, Tensor[]? "
         "activation_input=None, Tensor[]? activation_quant_scale=None, Tensor[]? "
         "activation_quant_offset=None, int? split_item=0, int? group_type=None, int? "
         "group_list_type=0, int? act_type=0, ScalarType? output_dtype=None) -> Tensor[]",
     .body = grouped_matmul,
     .gradient = kGradient},
    {.schema = "grouped_matmul_backward(Tensor[] grad, Tensor[] x, Tensor[] weight, Tensor[] bias, "
               "Tensor? group_list, int split_item, int group_type, int group_list_type, bool "
               "wants_x, bool wants_weight) -> (Tensor[], Tensor[], Tensor[])",
     .body = grouped_matmul_backward,
     .namespaces = {"softnpu"}},
    {.schema = "grouped_matmul_backward.List(Tensor[] grad, Tensor[] x, Tensor[] weight, Tensor[] "
               "bias, int[] group_list, int split_item, int group_type, int group_list_type, bool "
               "wants_x, bool wants_weight) -> (Tensor[], Tensor[], Tensor[])",
     .body = grouped_matmul_backward,
     .namespaces = {"softnpu"}},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
