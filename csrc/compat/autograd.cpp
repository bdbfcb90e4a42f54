#include "compat/version.h"

#if !SOFTNPU_TORCH_SINCE(2, 10)
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

// An operator without an autograd kernel, such as a collective, needs this. These torches give one
// to their own devices alone.
TORCH_LIBRARY_IMPL(_, AutogradPrivateUse1, m) {
  m.fallback(torch::autograd::basicAutogradNotImplementedFallback());
}
#endif
