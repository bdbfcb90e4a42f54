// What the checker must know about an operator, worked out once from its schema and the facts.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include "check/frontend.h"

namespace softnpu::check {

using Values = c10::ArrayRef<const c10::IValue>;

enum class Role : uint8_t {
  composite,    // the operators that it calls do the work, on the chip too
  bookkeeping,  // it touches no data: a view, an allocation, a question
  kernel,       // one piece of work, however it is done here
};

struct Parameter {
  bool is_read = false;
  bool is_written = false;
  bool is_partial = false;
  bool is_judged = false;  // a verdict may depend on its value
};

struct Operator {
  c10::OperatorHandle handle;
  std::string name;
  Support support;
  Role role = Role::composite;
  std::vector<Parameter> parameters;
  bool is_aten = false;
  bool decomposes = false;  // one of ATen's, into other operators
  bool is_view = false;
  bool is_copy = false;
  bool may_block = false;
  bool has_autocast = false;
  bool has_own_gradient = false;  // upstream's differs from the nodes that it leaves here
};

// Null if the record is not an operator's. The result lives as long as the process.
const Operator* operator_of(const at::RecordFunction& record);

}  // namespace softnpu::check
