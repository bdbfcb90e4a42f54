#include "bridge/plan.h"

#include <ATen/core/jit_type.h>

namespace softnpu::bridge {

namespace {

Role role_of(const c10::Argument& argument) {
  const std::string& name = argument.name();
  if (argument.is_out()) return Role::out;
  if (name == "target" || name == "index" || name == "indices") return Role::index;
  if (name == "accumulate") return Role::accumulate;
  if (name == "weight") return Role::weight;
  return name == "dtype" ? Role::dtype : Role::other;
}

}  // namespace

Plan::Plan(const c10::FunctionSchema& schema, Rules rules)
    : rules(rules), results(schema.returns().size()) {
  for (const c10::Argument& argument : schema.arguments()) {
    const bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    const bool advanced_index = *argument.type() == *c10::ListType::ofOptionalTensors();
    const bool may_be_on_host = advanced_index || (rules.takes_host_tensors && !parameters.empty());
    const auto* optional = argument.type()->castRaw<c10::OptionalType>();
    if (optional != nullptr && optional->getElementType()->kind() == c10::TypeKind::GeneratorType)
      generator = parameters.size();
    parameters.push_back(
        {written ? Use::write : (may_be_on_host ? Use::index : Use::read), role_of(argument)});
    writes |= written;
  }
  // Without a reduction, it only moves data.
  if (schema.name().starts_with("aten::scatter") &&
      !schema.name().starts_with("aten::scatter_add") && !schema.argumentIndexWithName("reduce"))
    this->rules.widens_half = false;
}

}  // namespace softnpu::bridge
