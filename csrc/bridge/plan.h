// What the bridge needs to know about an operator, worked out once from its schema.
#pragma once

#include "bridge/host_call.h"
#include "bridge/rules.h"
#include "core/call.h"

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
  bool writes_by_index;

  Plan(const c10::OperatorHandle& op, Rules rules);
};

}  // namespace softnpu::bridge
