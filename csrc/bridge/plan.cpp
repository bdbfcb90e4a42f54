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

Plan::Plan(const c10::OperatorHandle& op, Rules rules)
    : rules(rules),
      results(op.schema().returns().size()),
      writes_by_index(rules.adapts_dtypes() &&
                      core::effects_of(op).writes == core::Writes::by_index) {
  for (const c10::Argument& argument : op.schema().arguments()) {
    const bool written = core::is_written(argument);
    const bool advanced_index = *argument.type() == *c10::ListType::ofOptionalTensors();
    const bool may_be_on_host = advanced_index || (rules.takes_host_tensors && !parameters.empty());
    const auto* optional = argument.type()->castRaw<c10::OptionalType>();
    if (optional != nullptr && optional->getElementType()->kind() == c10::TypeKind::GeneratorType)
      generator = parameters.size();
    parameters.push_back(
        {written ? Use::write : (may_be_on_host ? Use::index : Use::read), role_of(argument)});
    writes |= written;
  }
}

}  // namespace softnpu::bridge
