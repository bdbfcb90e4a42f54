// How one of Ascend's operators is declared: a schema, a body, and perhaps a gradient and effects.
//
// The body runs with its tensors on one device, which is the current one, and its errors get the
// operator's name. It serves fake tensors too, so it takes sizes by sym_size, makes its results,
// and returns before it touches data if `are_fake()`.
#pragma once

#include "core/call.h"
#include "ops/define/arguments.h"

namespace softnpu::ops {

using Body = Results (*)(const Arguments&);
using core::Names;

// What a gradient's formula works with. It must call operators only, so that it can be traced.
class Backward {
 public:
  virtual ~Backward() = default;

  // The forward call's. A tensor that was not saved is None.
  virtual const Arguments& arguments() const = 0;
  virtual c10::IValue result(size_t index) const = 0;
  // Of a differentiable result, or of item `item` if that is a list. Zeros if none arrived.
  virtual Tensor grad(size_t index, size_t item = 0) const = 0;
  // Whether any arrived, for results that are seldom used.
  virtual bool has_grad(size_t index) const = 0;

  virtual bool wants(std::string_view input) const = 0;
  // A tensor, or a list for a list. Autograd casts it, and sums it if the input was broadcast.
  virtual void set(std::string_view input, const c10::IValue& grad) = 0;
  void set_each(const Names& inputs, const Results& grads) {
    for (size_t i = 0; i < inputs.size(); ++i) set(inputs[i], grads.at(i));
  }
};

struct Gradient {
  void (*formula)(Backward&) = nullptr;
  Names inputs;  // those that have a gradient; the others count as constants
  Names saved_inputs;
  std::vector<size_t> saved_results;
  std::vector<size_t> differentiable_results{0};
};

struct Operator {
  std::string schema;
  Body body;
  // With neither of these, a backward pass through the operator raises an error.
  Gradient gradient;
  // The body only calls operators, which autograd and tracing follow. It cannot look at data.
  bool composite = false;
  bool random = false;  // it may draw from the generator, so equal calls must not be merged
  core::Effects effects;

  Names host_tensors;        // may be on the CPU, as lists of lengths are
  bool accepts_cpu = false;  // all tensors may be on the CPU
  // Each is registered in turn. Ours alone are in "softnpu"; those of "npu" are torch_npu's names.
  std::vector<const char*> namespaces{"npu"};
  // Markdown for docs/operators.md: its limits, and where it differs from the chip.
  const char* notes = "";
};

// Each file ends with one of these. Several files are compiled as one unit, so a file without a
// header keeps its names in the namespace THIS_FILE, which the build makes unique.
struct Registration {
  Registration(std::initializer_list<Operator> operators, const char* file = __builtin_FILE());
};

struct Declaration {
  std::string name;  // with its namespace and overload
  const char* file;
  Operator definition;
};

const std::vector<Declaration>& declared_operators();

// Copies the results to the list `out`, which must fit them.
Results copy_to_out(const Arguments& args, Results results);

// The body of an overload that takes `out`, and perhaps a `workspace` that nothing here needs.
template <Body kBody>
Results into_out(const Arguments& args) {
  args.accept_hints({"out", "workspace"});
  return copy_to_out(args, kBody(args));
}

// Through the dispatcher, such as call("npu::npu_swiglu", {x}). Later arguments take their default.
Results call(std::string_view name, std::vector<c10::IValue> arguments);

// The same for long schemas. An argument is taken from `changes`, or else from `source` if that has
// one of its name.
Results call_with(std::string_view name, const Arguments& source,
                  std::initializer_list<std::pair<std::string_view, c10::IValue>> changes);

}  // namespace softnpu::ops
