// torch.autocast("npu"). The lists are the chip's, plus the recurrent layers.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <span>

#include "core/tensors.h"
#include "runtime/device.h"

namespace softnpu::runtime {
namespace {

enum class Policy : uint8_t {
  lower_precision,
  fp32,
  fp32_result,  // sets the `dtype` argument if the caller did not, which spares a copy
  widest,
};

constexpr std::array kLowerPrecision{"_convolution",
                                     "_convolution.deprecated",
                                     "convolution",
                                     "conv1d",
                                     "conv2d",
                                     "conv3d",
                                     "conv1d.padding",
                                     "conv2d.padding",
                                     "conv3d.padding",
                                     "conv_tbc",
                                     "conv_transpose1d",
                                     "conv_transpose2d.input",
                                     "conv_transpose3d.input",
                                     "prelu",
                                     "addmm",
                                     "addmv",
                                     "addr",
                                     "addbmm",
                                     "baddbmm",
                                     "bmm",
                                     "mm",
                                     "mv",
                                     "matmul",
                                     "linear",
                                     "einsum",
                                     "chain_matmul",
                                     "linalg_multi_dot",
                                     "scaled_dot_product_attention",
                                     "_thnn_fused_lstm_cell",
                                     "_thnn_fused_gru_cell",
                                     "lstm_cell",
                                     "gru_cell",
                                     "rnn_tanh_cell",
                                     "rnn_relu_cell",
                                     "lstm.input",
                                     "lstm.data",
                                     "gru.input",
                                     "gru.data",
                                     "rnn_tanh.input",
                                     "rnn_tanh.data",
                                     "rnn_relu.input",
                                     "rnn_relu.data"};

constexpr std::array kFp32{"acos",
                           "asin",
                           "cosh",
                           "sinh",
                           "tan",
                           "erfinv",
                           "exp",
                           "expm1",
                           "log",
                           "log10",
                           "log1p",
                           "log2",
                           "reciprocal",
                           "rsqrt",
                           "pow.Tensor_Scalar",
                           "pow.Tensor_Tensor",
                           "pow.Scalar",
                           "softplus",
                           "logsumexp",
                           "layer_norm",
                           "native_layer_norm",
                           "group_norm",
                           "frobenius_norm.dim",
                           "nuclear_norm",
                           "nuclear_norm.dim",
                           "norm.Scalar",
                           "norm.ScalarOpt_dim",
                           "renorm",
                           "dist",
                           "pdist",
                           "cdist",
                           "cosine_similarity",
                           "binary_cross_entropy_with_logits",
                           "cosine_embedding_loss",
                           "hinge_embedding_loss",
                           "huber_loss",
                           "kl_div",
                           "l1_loss",
                           "margin_ranking_loss",
                           "mse_loss",
                           "multi_margin_loss",
                           "multilabel_margin_loss",
                           "nll_loss",
                           "nll_loss2d",
                           "poisson_nll_loss",
                           "smooth_l1_loss",
                           "soft_margin_loss",
                           "triplet_margin_loss"};

constexpr std::array kFp32Result{"softmax.int",
                                 "log_softmax.int",
                                 "sum",
                                 "sum.dim_IntList",
                                 "prod",
                                 "prod.dim_int",
                                 "cumsum",
                                 "cumprod",
                                 "linalg_vector_norm",
                                 "linalg_matrix_norm",
                                 "linalg_matrix_norm.str_ord"};

constexpr std::array kWidest{"addcdiv", "addcmul",      "atan2",     "bilinear",    "cross",
                             "dot",     "grid_sampler", "index_put", "scatter_add", "tensordot"};

bool is_eligible(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         at::autocast::is_eligible(value.toTensor(), kNpu);
}

template <Policy kPolicy>
void run_cast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const std::span<c10::IValue> arguments = std::span(*stack).last(op.schema().arguments().size());
  if constexpr (kPolicy == Policy::fp32_result) {
    c10::IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value()];
    if (dtype.isNone() && is_eligible(arguments[0])) dtype = at::kFloat;
  } else {
    at::ScalarType dtype =
        kPolicy == Policy::fp32 ? at::kFloat : at::autocast::get_autocast_dtype(kNpu);
    if constexpr (kPolicy == Policy::widest) {
      for (const c10::IValue& argument : arguments) {
        if (is_eligible(argument))
          dtype = c10::promoteTypes(dtype, argument.toTensor().scalar_type());
      }
    }
    for (c10::IValue& argument : arguments) {
      core::map_tensors(argument, [&](const at::Tensor& tensor) {
        return at::autocast::cached_cast(dtype, tensor, kNpu);
      });
    }
  }
  op.callBoxed(stack);
}

void refuse_binary_cross_entropy(const c10::OperatorHandle& /*op*/, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(false,
              "binary_cross_entropy and BCELoss are unsafe to autocast, because their gradient can "
              "overflow half precision. "
              "Pass the logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss instead.");
}

template <Policy kPolicy>
void register_policy(torch::Library& library, std::span<const char* const> names) {
  for (const char* name : names)
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_cast<kPolicy>>());
}

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  register_policy<Policy::lower_precision>(m, kLowerPrecision);
  register_policy<Policy::fp32>(m, kFp32);
  register_policy<Policy::fp32_result>(m, kFp32Result);
  register_policy<Policy::widest>(m, kWidest);
  m.impl("binary_cross_entropy",
         torch::CppFunction::makeFromBoxedFunction<refuse_binary_cross_entropy>());
}

}  // namespace softnpu::runtime
