// Two names for the same bytes: a device tensor, and a CPU tensor that ATen's CPU kernels accept.
#pragma once

#include <ATen/core/Tensor.h>

namespace softnpu::bridge {

// Throws if the storage is too small for the tensor, as after FSDP has freed it by a resize.
void check_storage(const at::Tensor& tensor);

// A CPU storage over a device storage's bytes, which it keeps alive. A kernel that resizes it gets
// new device memory.
c10::Storage host_alias(c10::StorageImpl& storage, bool written);

// A CPU tensor with the shape and the flags of a strided device tensor, whose storage it checks.
at::Tensor host_alias(const at::Tensor& tensor, c10::Storage alias);

// If the alias was resized, moves its new memory to the device storage.
void take_over_resize(c10::StorageImpl& storage, c10::StorageImpl& alias);

// The device storage that a CPU storage aliases; or that storage itself, relabelled, if it is fresh
// device memory; or else a copy.
c10::Storage device_storage(const c10::TensorImpl& host, c10::Device device);

// The device tensor over device_storage(host).
at::Tensor device_tensor(at::Tensor host, c10::Device device);

// The same keys, for another backend.
c10::DispatchKeySet with_backend(c10::DispatchKeySet keys, c10::BackendComponent backend);

}  // namespace softnpu::bridge
