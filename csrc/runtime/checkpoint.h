#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <unordered_map>

namespace softnpu::runtime {

using Metadata = std::unordered_map<std::string, bool>;

// As in torch._C, for a torch whose own never see the device's entries.
Metadata get_tensor_metadata(const at::Tensor& tensor);
void set_tensor_metadata(const at::Tensor& tensor, Metadata metadata);

}  // namespace softnpu::runtime
