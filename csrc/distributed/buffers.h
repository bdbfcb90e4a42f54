// One call's tensors, as Gloo sees them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace softnpu::distributed {

using Tensors = std::vector<at::Tensor>;

// CPU aliases of device tensors. Only those that are not contiguous are ever copied. Their memory
// goes to no other tensor meanwhile, even if the program frees it by resizing a storage.
class Buffers {
 public:
  Buffers(at::TensorList tensors, bool written);

  // The flat, contiguous form of each tensor.
  Tensors open();
  // Brings what was written to any copies back to the device tensors.
  void write_back() const;

 private:
  std::vector<std::shared_ptr<void>> holds_;
  Tensors aliases_;
  Tensors packed_;
};

// Hides autograd, autocast and dispatch modes from the arithmetic on aliases.
struct PlainDispatch {
  c10::impl::ForceDispatchKeyGuard guard{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

}  // namespace softnpu::distributed
