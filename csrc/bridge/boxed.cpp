#include "bridge/boxed.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "bridge/alias.h"
#include "bridge/host_call.h"
#include "runtime/generator.h"

namespace softnpu::bridge {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

// Replaces each tensor in a value, or in a list, by convert(tensor).
template <class Convert>
void map_tensors(c10::IValue& value, const Convert& convert) {
  if (value.isTensor()) {
    value = convert(std::move(value).toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    // A new list, because the caller may share this one.
    c10::impl::GenericList converted(value.toList().elementType());
    converted.reserve(value.toListRef().size());
    for (c10::IValue element : value.toListRef()) {
      if (element.isTensor()) element = convert(std::move(element).toTensor());
      converted.emplace_back(std::move(element));
    }
    value = std::move(converted);
  }
}

// What the bridge needs from an operator's schema, worked out once.
struct Plan {
  std::vector<Use> uses;  // by argument
  std::optional<size_t> generator;
  size_t results;
  bool writes = false;

  explicit Plan(const c10::FunctionSchema& schema) : results(schema.returns().size()) {
    for (const c10::Argument& argument : schema.arguments()) {
      const bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
      const bool indices = *argument.type() == *c10::ListType::ofOptionalTensors();
      const auto* optional = argument.type()->castRaw<c10::OptionalType>();
      if (optional != nullptr && optional->getElementType()->kind() == c10::TypeKind::GeneratorType)
        generator = uses.size();
      uses.push_back(written ? Use::write : (indices ? Use::index : Use::read));
      writes |= written;
    }
  }
};

void run_boxed(const Plan& plan, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
               Stack& stack) {
  HostCall call(op.operator_name().name, plan.writes);
  const size_t first = stack.size() - plan.uses.size();
  for (size_t i = 0; i < plan.uses.size(); ++i) {
    c10::IValue& argument = stack[first + i];
    if (argument.isDevice()) argument = call.lend(argument.toDevice());
    map_tensors(argument,
                [&](const at::Tensor& tensor) { return call.lend(tensor, plan.uses[i]); });
  }
  // Also when the argument is None, or the kernel would consume the host's random numbers.
  if (plan.generator) {
    c10::IValue& generator = stack[first + *plan.generator];
    generator = runtime::host_generator_for_draw(generator.toOptional<at::Generator>(),
                                                 call.device().index());
  }
  {
    const HostCall::Scope scope(call);
    op.redispatchBoxed(with_backend(keys, c10::BackendComponent::CPUBit), &stack);
  }
  call.write_back();
  for (size_t i = stack.size() - plan.results; i < stack.size(); ++i) {
    map_tensors(stack[i], [&](at::Tensor result) { return call.reclaim(std::move(result)); });
  }
}

class BridgedOperator final : public c10::OperatorKernel {
 public:
  explicit BridgedOperator(const c10::FunctionSchema& schema) : plan_(schema) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    run_boxed(plan_, op, keys, *stack);
  }

 private:
  Plan plan_;
};

// For operators that other libraries register, at any time.
void bridge_any_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(DispatchKey::CPU), "The operator ",
                              op.operator_name(),
                              " cannot run on npu: it has neither an npu kernel nor a CPU kernel.");
  run_boxed(Plan(op.schema()), op, keys, *stack);
}

}  // namespace

void register_bridge() {
  // Never destroyed, like the dispatcher that refers to them.
  static auto* fallback =
      new torch::Library(torch::Library::IMPL, "_", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  static auto* aten = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::PrivateUse1,
                                         __FILE__, __LINE__);
  fallback->fallback(torch::CppFunction::makeFromBoxedFunction<bridge_any_operator>());

  // One by one as well, because a composite kernel outranks a fallback but not the CPU's own
  // kernel.
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("aten::")) continue;
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (op && op->hasKernelForDispatchKey(DispatchKey::CPU) &&
        !op->hasKernelForDispatchKey(DispatchKey::PrivateUse1)) {
      aten->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                                  std::make_unique<BridgedOperator>(op->schema())));
    }
  }
}

}  // namespace softnpu::bridge
