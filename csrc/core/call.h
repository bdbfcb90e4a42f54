// One call of an operator: its arguments, and what its declared effects come to for them.
#pragma once

#include <optional>

#include "core/effects.h"
#include "core/tensors.h"

namespace softnpu::core {

// Whether a tensor is a fake or a wrapper, so that any real work comes as further calls.
bool is_intercepted(Values arguments);

// The npu devices that a call's arguments mention.
struct Placement {
  std::optional<c10::Device> of_tensors;  // the first
  std::optional<c10::Device> named;       // by a `device` argument; it may lack an index

  explicit Placement(Values arguments);

  std::optional<c10::Device> of_results() const { return named ? named : of_tensors; }
};

// What a call does with a tensor's elements. It always counts as reading them.
struct Use {
  bool writes;
  bool is_partial;
};

// copy_, _to_copy or clone.
struct Copy {
  const at::Tensor& source;
  c10::Device target;
  at::ScalarType dtype;
  bool non_blocking;
};

// A view: the operator and the arguments must outlive it.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Values arguments) : Call(op, arguments, effects_of(op)) {}
  Call(const c10::OperatorHandle& op, Values arguments, const Effects& effects)
      : op(op), arguments(arguments), effects(effects) {}

  const std::string& name() const { return op.operator_name().name; }
  // None if the schema has no such argument.
  const c10::IValue& operator[](std::string_view argument) const;

  // Nothing if the elements of that argument are not used.
  std::optional<Use> use_of(size_t position) const;
  // Calls visit(tensor, use) for each tensor whose elements are.
  template <class Visit>
  void for_each_use(const Visit& visit) const {
    for (size_t i = 0; i < arguments.size(); ++i) {
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        if (const std::optional<Use> use = use_of(i)) visit(tensor, *use);
      });
    }
  }

  // The wait of a blocking copy is not among these.
  Wait wait() const;
  std::optional<Copy> as_copy() const;
  // The arguments that NPUGraph.update() may replace.
  std::span<const std::string_view> updatable() const;

  const c10::OperatorHandle& op;
  Values arguments;
  const Effects& effects;
};

}  // namespace softnpu::core
