#include "graph/operators.h"

#include <algorithm>

#include "bridge/compound.h"
#include "bridge/host_waits.h"
#include "runtime/capture.h"

namespace softnpu::graph {
namespace {

// None if the operator has no such argument.
c10::IValue named(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments,
                  std::string_view name) {
  const std::optional<int> index = schema.argumentIndexWithName(name);
  return index ? arguments[*index] : c10::IValue();
}

bool copies_to_host(const c10::FunctionSchema& schema, const Values& arguments) {
  if (schema.name() == "aten::copy_") return arguments[0].toTensor().is_cpu();
  if (schema.name() != "aten::_to_copy") return false;
  const c10::IValue device = named(schema, arguments, "device");
  return device.isDevice() && device.toDevice().is_cpu();
}

// Whether each writes slots.
std::unordered_map<std::string, bool>& declared_operators() {
  static std::unordered_map<std::string, bool> operators;
  return operators;
}

// Only a kernel's place of registration tells. For torch.library that is a Python file, a name in
// angle brackets, or /dev/null.
bool is_written_in_python(const c10::OperatorHandle& op) {
  if (!op.hasComputedKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) return false;
  const std::string place =
      op.getComputedKernelForDispatchKey(c10::DispatchKey::PrivateUse1).debug();
  return std::ranges::any_of(std::array{".py:", ">:", "/dev/null:"},
                             [&](const char* mark) { return place.find(mark) != place.npos; });
}

Writes writes_of(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (name.starts_with("aten::")) {
    const bool by_index = name.ends_with('_') && bridge::rules_for(name.substr(6)).writes_by_index;
    return by_index ? Writes::by_index : Writes::whole;
  }
  const auto declared = declared_operators().find(c10::toString(op.operator_name()));
  if (declared == declared_operators().end()) return Writes::unknown;
  return declared->second ? Writes::slots : Writes::whole;
}

}  // namespace

void declare_writes(const std::string& name, bool writes_slots) {
  declared_operators()[name] = writes_slots;
}

std::optional<c10::Device> device_in(const c10::IValue& value) {
  std::optional<c10::Device> device;
  if (value.isDevice() && value.toDevice().is_privateuseone()) device = value.toDevice();
  visit_tensors(value, [&](const at::Tensor& tensor) {
    if (tensor.defined() && tensor.is_privateuseone()) device = tensor.device();
  });
  return device;
}

bool is_device_work(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const bool decomposes = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
                          !op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1);
  return !decomposes && !op.hasTag(at::Tag::inplace_view) &&
         op.schema().name() != "aten::record_stream" &&
         std::ranges::any_of(
             arguments, [](const c10::IValue& value) { return device_in(value).has_value(); }) &&
         !is_written_in_python(op);
}

Traits checked_traits(const c10::OperatorHandle& op, const Values& arguments) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const c10::IValue non_blocking = named(schema, arguments, "non_blocking");
  Traits traits{
      .writes = writes_of(op),
      .only_allocates = name.starts_with("aten::empty") || name.starts_with("aten::new_empty"),
      .shares_host_memory = non_blocking.isBool() && non_blocking.toBool()};
  if (op.hasTag(at::Tag::data_dependent_output))
    runtime::refuse_during_capture("Reading a tensor's value, as item() does (" + name + "),");
  if (bridge::has_dynamic_shape(op, arguments))
    runtime::refuse_during_capture("A result whose shape depends on the data (" + name + ")");
  if (copies_to_host(schema, arguments) && !traits.shares_host_memory)
    runtime::refuse_during_capture("A blocking copy to the host");

  // Batch norm's schemas hide the writes to its statistics.
  for (size_t i = 0; i < arguments.size(); ++i) {
    visit_tensors(arguments[i], [&](const at::Tensor& tensor) { check_dense(name, tensor); });
    const c10::Argument& argument = schema.arguments()[i];
    if (traits.writes == Writes::unknown || argument.name().starts_with("running_") ||
        (argument.alias_info() != nullptr && argument.alias_info()->isWrite()))
      traits.written.push_back(i);
  }
  return traits;
}

void check_dense(std::string_view op, const at::Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(!tensor.defined() || !bridge::is_compound(tensor), op,
                              ": a graph cannot capture sparse, nested or quantized tensors.");
}

}  // namespace softnpu::graph
