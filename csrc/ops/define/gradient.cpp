#include "ops/define/gradient.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <map>

#include "compat/autograd.h"
#include "kernels/threads.h"
#include "runtime/sync_debug.h"

namespace softnpu::ops {
namespace {

using kernels::Range;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

// Appends the value's tensors to `all`, and returns where they are.
Range append_tensors(const c10::IValue& value, variable_list& all) {
  const int64_t begin = std::ssize(all);
  core::for_each_tensor(value, [&](const Tensor& tensor) { all.push_back(tensor); });
  return {begin, std::ssize(all)};
}

// An argument or result as it waits for the backward pass. Its tensors are kept only if `saves`.
class SavedValue {
 public:
  SavedValue(const c10::IValue& value, bool saves, bool is_result)
      : is_list_(value.isTensorList()) {
    if (!value.isTensor() && !is_list_) plain_ = value;
    if (!saves) return;
    core::for_each_tensor(value,
                          [&](const Tensor& tensor) { tensors_.emplace_back(tensor, is_result); });
  }

  c10::IValue unpack(const compat::NodePtr<torch::autograd::Node>& owner) const {
    if (tensors_.empty()) return plain_;
    variable_list tensors;
    for (const SavedVariable& saved : tensors_) tensors.push_back(saved.unpack(owner));
    return is_list_ ? c10::IValue(tensors) : c10::IValue(tensors[0]);
  }

  void release() {
    for (SavedVariable& saved : tensors_) saved.reset_data();
  }

 private:
  bool is_list_;
  c10::IValue plain_;
  std::vector<SavedVariable> tensors_;
};

struct FusedNode final : torch::autograd::Node {
  FusedNode(const c10::FunctionSchema& schema, void (*formula)(Backward&))
      : schema(schema), formula(formula) {}

  std::string name() const override { return schema.name() + "_backward"; }
  variable_list apply(variable_list&& grads) override;
  void release_variables() override {
    for (SavedValue& value : arguments) value.release();
    for (SavedValue& value : results) value.release();
  }

  const c10::FunctionSchema& schema;
  void (*formula)(Backward&);
  std::vector<SavedValue> arguments;
  std::vector<SavedValue> results;
  std::map<std::string_view, Range> edges;  // of each differentiable input
  std::map<size_t, Range> grad_slots;       // of each differentiable result
};

class Pass final : public Backward {
 public:
  Pass(FusedNode& node, const variable_list& grads)
      : node_(node),
        grads_(grads),
        values_(unpack_arguments(node)),
        arguments_(node.schema, values_),
        input_grads_(node.num_outputs()) {}

  const Arguments& arguments() const override { return arguments_; }
  c10::IValue result(size_t index) const override {
    return node_.results[index].unpack(node_.getptr());
  }

  Tensor grad(size_t index, size_t item) const override {
    const size_t slot = node_.grad_slots.at(index).begin + item;
    return grads_.at(slot).defined() ? grads_[slot] : node_.input_metadata(slot).zeros_like();
  }

  bool has_grad(size_t index) const override {
    const Range slots = node_.grad_slots.at(index);
    return std::any_of(grads_.begin() + slots.begin, grads_.begin() + slots.end,
                       [](const Tensor& grad) { return grad.defined(); });
  }

  bool wants(std::string_view input) const override {
    const Range edges = node_.edges.at(input);
    return node_.task_should_compute_output({{edges.begin, edges.end}});
  }

  void set(std::string_view input, const c10::IValue& grad) override {
    if (!wants(input)) return;
    int64_t edge = node_.edges.at(input).begin;
    core::for_each_tensor(grad, [&](const Tensor& tensor) { input_grads_.at(edge++) = tensor; });
  }

  variable_list take_input_grads() { return std::move(input_grads_); }

 private:
  static Results unpack_arguments(FusedNode& node) {
    Results values;
    for (const SavedValue& value : node.arguments) values.push_back(value.unpack(node.getptr()));
    return values;
  }

  FusedNode& node_;
  const variable_list& grads_;
  Results values_;
  Arguments arguments_;
  variable_list input_grads_;
};

variable_list FusedNode::apply(variable_list&& grads) {
  Pass pass(*this, grads);
  // The formula may call kernels directly, so the profiler must be told that this is device work.
  RECORD_FUNCTION(schema.name() + "_grad", std::vector<c10::IValue>(grads.begin(), grads.end()));
  const runtime::InsideKernel inside;
  formula(pass);
  return pass.take_input_grads();
}

class AutogradKernel final : public c10::OperatorKernel {
 public:
  explicit AutogradKernel(Gradient gradient) : gradient_(std::move(gradient)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const c10::FunctionSchema& schema = op.schema();
    const auto node = node_for(schema, std::span(*stack).last(schema.arguments().size()));
    {
      const at::AutoDispatchBelowADInplaceOrView below;
      op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    }
    if (!node) return;
    const std::span results = std::span(*stack).last(schema.returns().size());
    variable_list differentiable;
    for (const size_t index : gradient_.differentiable_results)
      node->grad_slots[index] = append_tensors(results[index], differentiable);
    torch::autograd::set_history(differentiable, node);
    for (size_t i = 0; i < results.size(); ++i) {
      node->results.emplace_back(results[i], std::ranges::count(gradient_.saved_results, i) > 0,
                                 /*is_result=*/true);
    }
  }

 private:
  // Null if nothing needs a gradient.
  compat::NodePtr<FusedNode> node_for(const c10::FunctionSchema& schema,
                                      core::Values values) const {
    variable_list inputs;
    std::map<std::string_view, Range> edges;
    for (const std::string_view name : gradient_.inputs) {
      const std::optional<int> index = schema.argumentIndexWithName(name);
      edges[name] = index ? append_tensors(values[*index], inputs) : Range{};
    }
    TORCH_CHECK_NOT_IMPLEMENTED(
        std::ranges::none_of(
            inputs, [](const Tensor& input) { return input._fw_grad(/*level=*/0).defined(); }),
        schema.name(), " does not support forward-mode AD");
    if (!torch::autograd::compute_requires_grad(inputs)) return {};

    auto node = compat::make_node<FusedNode>(schema, gradient_.formula);
    node->set_next_edges(torch::autograd::collect_next_edges(inputs));
    node->edges = std::move(edges);
    for (size_t i = 0; i < values.size(); ++i) {
      const std::string& name = schema.arguments()[i].name();
      node->arguments.emplace_back(values[i], std::ranges::count(gradient_.saved_inputs, name) > 0,
                                   /*is_result=*/false);
    }
    return node;
  }

  Gradient gradient_;
};

}  // namespace

torch::CppFunction autograd_kernel(Gradient gradient) {
  return torch::CppFunction::makeFromBoxedFunctor(
      std::make_unique<AutogradKernel>(std::move(gradient)));
}

}  // namespace softnpu::ops
