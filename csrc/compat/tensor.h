#pragma once

#include <c10/core/TensorImpl.h>

#include "compat/version.h"

namespace softnpu::compat {

// Whether Python has been given this tensor.
inline bool has_python_object(const c10::TensorImpl& tensor) {
#if SOFTNPU_TORCH_SINCE(2, 10)
  return tensor.pyobj_slot()->load_pyobj() != nullptr;
#else
  return tensor.pyobj_slot()->_unchecked_untagged_pyobj() != nullptr;
#endif
}

}  // namespace softnpu::compat
