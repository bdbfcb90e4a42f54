// ATen composites whose own checks refuse what the chip accepts.
#include <ATen/ops/one_hot_native.h>
#include <torch/library.h>

namespace softnpu::ops::THIS_FILE {
namespace {

at::Tensor one_hot(const at::Tensor& self, int64_t classes) {
  if (self.scalar_type() != at::kInt) return at::native::one_hot(self, classes);
  return at::native::one_hot(self.to(at::kLong), classes).to(at::kInt);
}

// Decides whether `a.data = b` is allowed. Module.to() needs it to move a parameter in place, which
// keeps tied weights tied and optimizers attached.
bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  using c10::DispatchKey;
  const auto both_have = [&](DispatchKey host, DispatchKey device) {
    const auto has = [&](const at::Tensor& tensor) {
      return tensor.key_set().has(host) || tensor.key_set().has(device);
    };
    return has(self) && has(from);
  };
  return both_have(DispatchKey::CPU, DispatchKey::PrivateUse1) ||
         both_have(DispatchKey::SparseCPU, DispatchKey::SparsePrivateUse1) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

void register_all(torch::Library& library) {
  library.impl("one_hot", TORCH_FN(one_hot));
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { register_all(m); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { register_all(m); }

}  // namespace softnpu::ops::THIS_FILE
