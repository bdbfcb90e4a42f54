#include "graph/operators.h"

#include <algorithm>

#include "bridge/compound.h"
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

}  // namespace

// PyTorch's tag covers every call of an operator; these are the calls that it wrongs.
bool has_dynamic_shape(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  if (!op.hasTag(at::Tag::dynamic_output_shape)) return false;
  if (schema.name() == "aten::index") {
    bool has_mask = false;
    visit_tensors(arguments[1], [&](const at::Tensor& index) {
      has_mask |= index.defined() && index.is_privateuseone() &&
                  (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte);
    });
    return has_mask;
  }
  if (schema.name() == "aten::one_hot") return arguments[1].toInt() < 0;
  if (schema.name() == "aten::_ctc_loss") return device_in(arguments[2]).has_value();
  return named(schema, arguments, "output_size").isNone();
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
         std::ranges::any_of(arguments,
                             [](const c10::IValue& value) { return device_in(value).has_value(); });
}

Traits checked_traits(const c10::OperatorHandle& op, const Values& arguments) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const c10::IValue non_blocking = named(schema, arguments, "non_blocking");
  Traits traits{
      .only_allocates = name.starts_with("aten::empty") || name.starts_with("aten::new_empty"),
      .shares_host_memory = non_blocking.isBool() && non_blocking.toBool()};
  if (op.hasTag(at::Tag::data_dependent_output))
    runtime::refuse_during_capture("Reading a tensor's value, as item() does (" + name + "),");
  if (has_dynamic_shape(op, arguments))
    runtime::refuse_during_capture("A result whose shape depends on the data (" + name + ")");
  if (copies_to_host(schema, arguments) && !traits.shares_host_memory)
    runtime::refuse_during_capture("A blocking copy to the host");

  // Schemas outside ATen often hide their writes, and batch norm's hide those to its statistics.
  const bool is_aten = name.starts_with("aten::");
  for (size_t i = 0; i < arguments.size(); ++i) {
    visit_tensors(arguments[i], [&](const at::Tensor& tensor) { check_dense(name, tensor); });
    const c10::Argument& argument = schema.arguments()[i];
    if (!is_aten || argument.name().starts_with("running_") ||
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
