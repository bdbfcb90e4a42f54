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

// IValue's own test misses the lists of optional tensors that TorchScript makes.
inline bool is_list_of_tensors(const c10::IValue& value) {
  if (!value.isList()) return false;
  const c10::ArrayRef<c10::IValue> elements = value.toListRef();
  const auto* first = std::ranges::find_if_not(elements, &c10::IValue::isNone);
  return first != elements.end() && first->isTensor();
}

// Calls visit(tensor) for each tensor in a value, or in a list, undefined ones too.
template <class Visit>
void visit_tensors(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    visit(value.toTensor());
  } else if (is_list_of_tensors(value)) {
    for (const c10::IValue& element : value.toListRef()) {
      if (element.isTensor()) visit(element.toTensor());
    }
  }
}

// Replaces each of those by convert(tensor).
template <class Convert>
void map_tensors(c10::IValue& value, const Convert& convert) {
  if (value.isTensor()) {
    value = convert(std::move(value).toTensor());
  } else if (is_list_of_tensors(value)) {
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
