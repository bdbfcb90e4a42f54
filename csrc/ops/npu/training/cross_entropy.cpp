// Cross entropy of logits and class indices. The z-loss, which upstream has yet to support, is
// refused, and its two results are empty.
#include <ATen/ops/empty.h>

#include <numeric>

#include "kernels/training.h"
#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/shared/tensors.h"

namespace softnpu::ops::THIS_FILE {
namespace {

using kernels::Labels;

enum class Reduction : uint8_t { none, mean, sum };

// The arguments that the forward and backward operators share.
class Targets {
 public:
  // `scores` names the argument of shape [rows, classes].
  Targets(const Arguments& args, std::string_view scores)
      : reduction_(static_cast<Reduction>(
            expect_one_of("reduction", args.text("reduction"), {"none", "mean", "sum"}))),
        smoothing_(args.real("label_smoothing")) {
    const Tensor x = args.tensor(scores);
    const Tensor target = args.tensor("target");
    const Tensor weight = args.tensor("weight");
    expect_floating(scores, x);
    expect_dims(scores, x, 2);
    TORCH_CHECK(x.sym_size(1) > 0, scores, " must have a class, but has shape ", x.sym_sizes());
    expect_index_dtype("target", target);
    expect_shape("target", target, {x.sym_size(0)});
    expect_floating("weight", weight);
    expect_shape("weight", weight, {x.sym_size(1)});
    TORCH_CHECK(smoothing_ >= 0 && smoothing_ <= 1,
                "label_smoothing must be between 0 and 1, but got ", smoothing_);
    if (args.are_fake()) return;

    if (weight.defined()) weight_ = weight.to(at::kFloat).contiguous();
    const int64_t ignored = args.integer("ignore_index");
    const int64_t last = x.size(1) - 1;
    classes_ = read_integers("target", target, INT64_MIN, INT64_MAX);
    for (int64_t& label : classes_)
      label = label == ignored ? Labels::kIgnored : expect_between("target", label, 0, last);
  }

  bool reduces() const { return reduction_ != Reduction::none; }

  Labels labels() const {
    return {classes_.data(), weight_.defined() ? weight_.const_data_ptr<float>() : nullptr,
            static_cast<float>(smoothing_)};
  }

  // What the sum of the rows' losses is divided by.
  double divisor() const {
    if (reduction_ != Reduction::mean) return 1;
    const Labels all = labels();
    double total = 0;
    for (const int64_t label : classes_)
      total += label == Labels::kIgnored ? 0 : all.weight_of(label);
    return total;
  }

 private:
  Reduction reduction_;
  double smoothing_;
  Tensor weight_;
  std::vector<int64_t> classes_;
};

Results cross_entropy(const Arguments& args) {
  const Targets targets(args, "input");
  const Tensor x = args.tensor("input");
  const auto empty = [&](c10::SymIntArrayRef shape) {
    return at::empty_symint(shape, x.options());
  };
  const Tensor loss = empty({targets.reduces() ? c10::SymInt(1) : x.sym_size(0)});
  const Tensor log_prob = empty(x.sym_sizes());
  Results results{loss, log_prob, empty({0}), empty({0})};
  if (args.are_fake()) return results;

  std::vector<float> losses(x.size(0));
  kernels::cross_entropy(
      {targets.labels(), input_matrix(x.contiguous()), output_matrix(log_prob), losses.data()});
  if (targets.reduces()) {
    const double total = std::accumulate(losses.begin(), losses.end(), 0.);
    losses = {static_cast<float>(total / targets.divisor())};
  }
  kernels::convert({kernels::fp32_matrix(losses.data(), 1, loss.numel(), 0), output_matrix(loss)});
  return results;
}

Results cross_entropy_backward(const Arguments& args) {
  const Targets targets(args, "log_prob");
  const Tensor log_prob = args.tensor("log_prob");
  const Tensor grad = args.tensor("grad_loss");
  expect_dtype("grad_loss", grad, log_prob.scalar_type());
  if (!targets.reduces() || grad.dim() > 0)
    expect_shape("grad_loss", grad, {targets.reduces() ? c10::SymInt(1) : log_prob.sym_size(0)});
  for (const char* name : {"grad_zloss", "lse_for_zloss"}) {
    TORCH_CHECK_NOT_IMPLEMENTED(!args.has(name) || args.tensor(name).sym_numel() == 0, name,
                                " must be None or empty, because the z-loss is not supported");
  }
  const Tensor result = at::empty_symint(log_prob.sym_sizes(), log_prob.options());
  if (args.are_fake()) return {result};

  const int64_t rows = log_prob.size(0);
  std::vector<float> grads(rows);
  kernels::convert(
      {input_matrix(grad.expand({rows})), kernels::fp32_matrix(grads.data(), 1, rows, 0)});
  const auto divisor = static_cast<float>(targets.divisor());
  for (float& value : grads) value /= divisor;
  kernels::cross_entropy_backward(
      {targets.labels(), input_matrix(log_prob.contiguous()), grads.data(), output_matrix(result)});
  return {result};
}

void cross_entropy_gradient(Backward& pass) {
  const Arguments& args = pass.arguments();
  const c10::IValue none;
  pass.set("input",
           call("npu::npu_cross_entropy_loss_backward",
                {pass.grad(0), pass.result(1), args["target"], args.tensor("weight"), none, none,
                 args["reduction"], args["ignore_index"], args["label_smoothing"]})[0]);
}

const Registration registration{
    {.schema = "npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, "
               "str reduction='mean', int ignore_index=-100, float label_smoothing=0.0, "
               "float lse_square_scale_for_zloss=0.0, bool return_zloss=False) "
               "-> (Tensor, Tensor, Tensor, Tensor)",
     .body = cross_entropy,
     .gradient = {.formula = cross_entropy_gradient,
                  .inputs = {"input"},
                  .saved_inputs = {"target", "weight"},
                  .saved_results = {1}},
     .notes = "Tuned. The z-loss is unsupported upstream too, and its two results are empty. "
              "Weights, smoothing and `ignore_index` have gradients with every reduction"},
    {.schema = "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target, "
               "Tensor? weight=None, Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, "
               "str reduction='mean', int ignore_index=-100, float label_smoothing=0.0, "
               "float lse_square_scale_for_zloss=0.0) -> Tensor",
     .body = cross_entropy_backward,
     .notes = "Tuned. The z-loss's tensors may be empty"},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
