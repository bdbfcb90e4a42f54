// What the bridge needs to know about an operator, worked out once from its schema.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include "bridge/host_call.h"
#include "bridge/rules.h"

namespace softnpu::bridge {

// What the dtype rules know an argument as.
enum class Role : uint8_t { other, index, weight, dtype, accumulate, out };

struct Parameter {
  Use use;
  Role role;
};

struct Plan {
  Rules rules;
  std::vector<Parameter> parameters;
  size_t results;
  std::optional<size_t> generator;
  bool writes = false;

  Plan(const c10::FunctionSchema& schema, Rules rules);
};

// Replaces each tensor in a value, or in a list, by convert(tensor).
template <class Convert>
void map_tensors(c10::IValue& value, const Convert& convert) {
  if (value.isTensor()) {
    value = convert(std::move(value).toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    // A new list, because the caller may share this one.
    c10::impl::GenericList converted(value.toList().elementType());
    converted.reserve(value.toListRef().size());
    for (const c10::IValue& element : value.toListRef()) {
      converted.push_back(element.isTensor() ? c10::IValue(convert(element.toTensor())) : element);
    }
    value = converted;
  }
}

}  // namespace softnpu::bridge
