#include "compat/dispatcher.h"

#include <c10/core/SafePyObject.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "compat/version.h"

namespace softnpu::compat {

std::string place_of_kernel(const c10::OperatorHandle& op, c10::DispatchKey key) {
  if (!op.hasComputedKernelForDispatchKey(key)) return {};
#if SOFTNPU_TORCH_SINCE(2, 9)
  return op.getComputedKernelForDispatchKey(key).debug();
#else
  const std::string table = "\n" + op.dumpComputedTable();
  const size_t line = table.find(c10::str("\n", key, ": "));
  return line == table.npos ? "" : table.substr(line + 1, table.find('\n', line + 1) - line);
#endif
}

#if SOFTNPU_TORCH_SINCE(2, 13)
bool pass_below_python(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                       torch::jit::Stack* /*stack*/) {
  return false;
}
#else
namespace {

c10::impl::PyInterpreter* interpreter_for(c10::ArrayRef<c10::IValue> arguments) {
  using Modes = c10::impl::TorchDispatchModeTLS;
  if (Modes::stack_len() > 0) return &Modes::get_stack_at(0)->pyinterpreter();
  c10::impl::PyInterpreter* found = nullptr;
  for (const c10::IValue& argument : arguments) {
    argument.visit([&](const c10::IValue& value) {
      if (value.isTensor() && value.toTensor().key_set().has(c10::DispatchKey::Python))
        found = value.toTensor().unsafeGetTensorImpl()->pyobj_slot()->pyobj_interpreter();
      return found != nullptr;
    });
  }
  return found;
}

}  // namespace

bool pass_below_python(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  using Keys = c10::DispatchKeySet;
  if (!keys.has(c10::DispatchKey::Python)) return false;
  c10::impl::PyInterpreter* interpreter =
      interpreter_for(torch::jit::last(*stack, op.schema().arguments().size()));
  if (interpreter == nullptr) return false;
  const c10::impl::ExcludeDispatchKeyGuard done(
      Keys(Keys::FULL) ^
      Keys(Keys::FULL_AFTER, c10::DispatchKey::Fake).add(c10::DispatchKey::Fake));
  (*interpreter)->dispatch(op, stack);
  return true;
}
#endif

}  // namespace softnpu::compat
