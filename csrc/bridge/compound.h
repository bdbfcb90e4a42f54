// Sparse, nested and quantized tensors. Each is a few plain tensors and some metadata, so it
// crosses the bridge by having its parts cross.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace softnpu::bridge {

using PartConverter = c10::function_ref<at::Tensor(const at::Tensor&)>;

inline bool is_compound(const at::Tensor& tensor) {
  return !tensor.key_set().has(c10::DispatchKey::Dense);
}

// A tensor like `model`, made of convert(part) for each of its parts.
at::Tensor convert_parts(const at::Tensor& model, PartConverter convert);

// Gives `target` the metadata and the parts of `source`, which is of its kind and on its device.
void assign_parts(const at::Tensor& target, const at::Tensor& source);

}  // namespace softnpu::bridge
