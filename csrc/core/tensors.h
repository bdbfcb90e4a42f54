// The walk over the tensors in an operator's arguments or results.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <algorithm>
#include <span>

namespace softnpu::core {

using Values = std::span<const c10::IValue>;

// IValue's own test misses the lists of optional tensors that TorchScript makes.
inline bool is_list_of_tensors(const c10::IValue& value) {
  if (!value.isList()) return false;
  const c10::ArrayRef<c10::IValue> elements = value.toListRef();
  const auto* first = std::ranges::find_if_not(elements, &c10::IValue::isNone);
  return first != elements.end() && first->isTensor();
}

// Calls visit(tensor) for each defined tensor, alone or in a list.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  const Values elements = is_list_of_tensors(value) ? Values(value.toListRef()) : Values(&value, 1);
  for (const c10::IValue& element : elements) {
    if (element.isTensor() && element.toTensor().defined()) visit(element.toTensor());
  }
}

template <class Visit>
void for_each_tensor(Values values, const Visit& visit) {
  for (const c10::IValue& value : values) for_each_tensor(value, visit);
}

// In one value or in several.
template <class Source, class Predicate>
bool any_tensor(const Source& source, const Predicate& holds) {
  bool found = false;
  for_each_tensor(source, [&](const at::Tensor& tensor) { found = found || holds(tensor); });
  return found;
}

// Replaces each tensor, undefined ones too, by convert(tensor).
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

}  // namespace softnpu::core
