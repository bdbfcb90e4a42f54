// The list operators that optimizers use. One parallel pass covers all tensors of a list. Lists
// that our kernel does not take go to ATen's loop over the tensors.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <span>

#include "ops/shared/pointwise_operator.h"

namespace softnpu::ops::THIS_FILE {
namespace {

using enum kernels::Function;

// The operator's tensor lists are the function's operands. Its scalar, or list of scalars, is the
// constant numbered `slot`; the other constant is 1.
class ListOperator final : public c10::OperatorKernel {
 public:
  ListOperator(kernels::Function function, size_t slot) : function_(function), slot_(slot) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    const size_t count = op.schema().arguments().size();
    std::vector<FlatOperands> items;
    if (!gather(std::span(*stack).last(count), items)) {
      return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
    }
    const bool in_place = op.schema().returns().empty();
    c10::List<at::Tensor> results;
    for (FlatOperands& item : items) {
      item.out = in_place ? item.inputs[0] : empty_like_flat(item.inputs[0]);
      // Autograd leaves the versions of a list to its kernel.
      in_place ? item.out.unsafeGetTensorImpl()->bump_version() : results.push_back(item.out);
    }
    map_each(function_, items);
    torch::jit::drop(*stack, count);
    if (!in_place) stack->emplace_back(std::move(results));
  }

 private:
  bool gather(std::span<const c10::IValue> arguments, std::vector<FlatOperands>& items) const {
    items.resize(arguments[0].toListRef().size());
    for (const c10::IValue& argument : arguments) {
      if (argument.isList() && argument.toListRef().size() != items.size()) return false;
      for (size_t i = 0; i < items.size(); ++i) {
        const c10::IValue& value = argument.isList() ? argument.toListRef()[i] : argument;
        if (value.isTensor()) {
          items[i].inputs.push_back(value.toTensor());
        } else if (is_real(value.toScalar())) {
          items[i].constants[slot_] = value.toScalar().toFloat();
        } else {
          return false;
        }
      }
    }
    return !items.empty() && can_map_together(items);
  }

  kernels::Function function_;
  size_t slot_;
};

struct Entry {
  const char* name;
  std::initializer_list<const char*> overloads;
  kernels::Function function;
  size_t slot;
};

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  const std::initializer_list<const char*> scalars{".Scalar", ".ScalarList"};
  for (const Entry& entry : {Entry{"add", {".List"}, Add, 0},
                             {"add", scalars, AddNumber, 1},
                             {"sub", {".List"}, Subtract, 0},
                             {"sub", scalars, SubtractNumber, 1},
                             {"mul", {".List"}, Multiply, 0},
                             {"mul", scalars, MultiplyByNumber, 1},
                             {"div", {".List"}, Divide, 0},
                             {"div", scalars, DivideByNumber, 1},
                             {"addcmul", scalars, AddProduct, 0},
                             {"addcdiv", scalars, AddQuotient, 0},
                             {"lerp", scalars, Interpolate, 0},
                             {"neg", {""}, Negate, 0},
                             {"sqrt", {""}, SquareRoot, 0}}) {
    for (const char* overload : entry.overloads) {
      for (const char* in_place : {"", "_"}) {
        m.impl(c10::str("_foreach_", entry.name, in_place, overload).c_str(),
               torch::CppFunction::makeFromBoxedFunctor(
                   std::make_unique<ListOperator>(entry.function, entry.slot)));
      }
    }
  }
}

}  // namespace softnpu::ops::THIS_FILE
