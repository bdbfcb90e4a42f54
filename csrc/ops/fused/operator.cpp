#include "ops/fused/operator.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <deque>

#include "bridge/host_call.h"
#include "ops/fused/gradient.h"
#include "runtime/device.h"

namespace softnpu::ops {
namespace {

class BodyKernel final : public c10::OperatorKernel {
 public:
  explicit BodyKernel(Operator definition) : definition_(std::move(definition)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    const c10::FunctionSchema& schema = op.schema();
    const std::span values = std::span(*stack).last(schema.arguments().size());
    Results results;
    try {
      std::optional<runtime::DeviceScope> scope;
      if (const c10::Device device = common_device(schema, values); device.is_privateuseone())
        scope.emplace(device);
      const Arguments arguments(schema, values);
      results = definition_.body(arguments);
      arguments.refuse_unread();
    } catch (c10::Error& error) {
      if (error.context().empty()) error.add_context("in " + schema.name());
      throw;
    }
    TORCH_INTERNAL_ASSERT(results.size() == schema.returns().size(), schema.name());
    torch::jit::drop(*stack, values.size());
    std::ranges::move(results, std::back_inserter(*stack));
  }

 private:
  c10::Device common_device(const c10::FunctionSchema& schema,
                            std::span<const c10::IValue> values) const {
    std::optional<c10::Device> device;
    for (size_t i = 0; i < values.size(); ++i) {
      const std::string& name = schema.arguments()[i].name();
      for_each_tensor(values[i], [&](const Tensor& tensor) {
        if (tensor.is_cpu() && std::ranges::count(definition_.host_tensors, name) > 0) return;
        if (device && *device != tensor.device())
          bridge::throw_mixed_devices(schema.name(), *device, tensor.device());
        device = tensor.device();
        TORCH_CHECK(tensor.is_privateuseone() || tensor.is_meta() ||
                        (tensor.is_cpu() && definition_.accepts_cpu),
                    name, " must be an npu tensor, but is on ", tensor.device());
        TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested(), name,
                    " must be a dense tensor");
      });
    }
    return device.value_or(c10::kCPU);
  }

  Operator definition_;
};

void define(torch::Library& library, const Operator& definition) {
  using Key = c10::DispatchKey;
  c10::FunctionSchema schema = torch::schema(definition.schema);
  const std::string name = c10::toString(schema.operator_name());
  const bool mutates = schema.is_mutable();
  const auto serve = [&](Key key, torch::CppFunction kernel) {
    library.impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
  };
  library.def(std::move(schema), {at::Tag::pt2_compliant_tag});
  serve(definition.composite ? Key::CompositeImplicitAutograd : Key::CompositeExplicitAutograd,
        torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BodyKernel>(definition)));
  if (definition.composite) return;
  serve(Key::Autograd, definition.gradient.formula != nullptr
                           ? autograd_kernel(definition.gradient)
                           : torch::autograd::autogradNotImplementedFallback());
  if (mutates) serve(Key::ADInplaceOrView, version_counting_kernel());
}

}  // namespace

Registration::Registration(std::initializer_list<Operator> operators) {
  static std::deque<torch::Library> libraries;
  for (const Operator& definition : operators) {
    for (const char* space : definition.namespaces) {
      define(libraries.emplace_back(torch::Library::FRAGMENT, space, std::nullopt, __FILE__,
                                    __LINE__),
             definition);
    }
  }
}

Results call(std::string_view name, std::vector<c10::IValue> arguments) {
  const size_t dot = std::min(name.find('.'), name.size());
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(
      std::string(name.substr(0, dot)).c_str(),
      std::string(name.substr(std::min(dot + 1, name.size()))).c_str());
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor() && !argument.toTensor().defined()) argument = c10::IValue();
  }
  for (const c10::Argument& later : std::span(op.schema().arguments()).subspan(arguments.size()))
    arguments.push_back(later.default_value().value());
  op.callBoxed(arguments);
  return arguments;
}

}  // namespace softnpu::ops
