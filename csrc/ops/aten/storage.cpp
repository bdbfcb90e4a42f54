// Operators that make tensors, or change which memory they cover.
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_lazy_clone_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <torch/library.h>

#include "ops/shared/tensors.h"
#include "runtime/allocator.h"
#include "runtime/device.h"
#include "runtime/watcher.h"

namespace softnpu::ops::THIS_FILE {
namespace {

c10::Device factory_device(std::optional<at::Layout> layout, std::optional<at::Device> device,
                           std::optional<bool> pin_memory) {
  TORCH_CHECK(c10::layout_or_default(layout) == at::kStrided, "Expected a strided layout, but got ",
              *layout);
  TORCH_CHECK(!c10::pinned_memory_or_default(pin_memory), "Only dense CPU tensors can be pinned");
  runtime::initialize();
  return {runtime::kNpu, runtime::checked_index(device ? device->index() : c10::DeviceIndex{-1})};
}

bool fills_new_memory() {
  return at::globalContext().deterministicAlgorithms() &&
         at::globalContext().deterministicFillUninitializedMemory();
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pin_memory, std::optional<at::MemoryFormat> memory_format) {
  at::Tensor result = empty_on(factory_device(layout, device, pin_memory), sizes,
                               c10::dtype_or_default(dtype), memory_format);
  if (fills_new_memory()) at::native::fill_empty_deterministic_(result);
  return result;
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                         std::optional<at::Device> device, std::optional<bool> pin_memory) {
  at::Tensor result = empty_strided_on(factory_device(layout, device, pin_memory), sizes, strides,
                                       c10::dtype_or_default(dtype));
  if (fills_new_memory()) at::native::fill_empty_deterministic_(result);
  return result;
}

// The tangent that forward-mode AD uses for a constant. It has no memory.
at::Tensor zero_tensor(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                       std::optional<at::Layout> layout, std::optional<at::Device> device,
                       std::optional<bool> pin_memory) {
  at::native::ZeroTensorAllocator allocator(factory_device(layout, device, pin_memory));
  constexpr c10::DispatchKeySet kKeys(
      {c10::DispatchKey::PrivateUse1, c10::DispatchKey::ZeroTensor});
  at::Tensor result = at::detail::empty_generic(sizes, &allocator, kKeys,
                                                c10::dtype_or_default(dtype), std::nullopt);
  result.storage().unsafeGetStorageImpl()->set_allocator(&runtime::device_allocator());
  return result;
}

void grow_storage(const at::Tensor& self, size_t bytes) {
  if (self.numel() > 0 && bytes > self.storage().nbytes())
    runtime::resize_storage(*self.storage().unsafeGetStorageImpl(), bytes);
}

const at::Tensor& resize_(const at::Tensor& self, at::IntArrayRef sizes,
                          std::optional<at::MemoryFormat> memory_format) {
  TORCH_CHECK(memory_format != at::MemoryFormat::Preserve, "Unsupported memory format ",
              *memory_format);
  at::detail::check_size_nonnegative(sizes);
  c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
  const auto old_bytes = static_cast<int64_t>(self.storage().nbytes());
  if (impl.sizes() != sizes) {
    // The memory comes first, so that running out of it leaves the tensor as it was.
    const size_t bytes =
        at::detail::computeStorageNbytesContiguous(sizes, impl.itemsize(), impl.storage_offset());
    if (c10::multiply_integers(sizes) > 0 && bytes > self.storage().nbytes()) {
      runtime::resize_storage(*self.storage().unsafeGetStorageImpl(), bytes);
    }
    impl.set_sizes_contiguous(sizes);
  }
  if (memory_format) impl.empty_tensor_restride(*memory_format);
  if (fills_new_memory()) at::native::fill_resize_deterministic_(self, old_bytes);
  return self;
}

at::Tensor& set_storage(at::Tensor& self, at::Storage storage, int64_t offset,
                        at::IntArrayRef sizes, at::IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
  impl.set_storage_offset(offset);
  if (strides.data() != nullptr) {
    impl.set_sizes_and_strides(sizes, strides);
  } else {
    impl.set_sizes_contiguous(sizes);
  }
  grow_storage(self, at::detail::computeStorageNbytes(impl.sizes(), impl.strides(), impl.itemsize(),
                                                      offset));
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  return set_storage(self, empty_on(self.device(), {0}, self.scalar_type()).storage(), 0, {0}, {});
}

// The first write to either tensor allocates its copy, whichever device is current then.
at::Tensor lazy_clone(const at::Tensor& self) {
  self.storage().unsafeGetStorageImpl()->set_allocator(&runtime::allocator_on(self.get_device()));
  return at::native::_lazy_clone(self);
}

// The memory needs no protecting: work on every stream has finished when its call returns.
void record_stream(at::Tensor& self, c10::Stream stream) {
  TORCH_CHECK(stream.device_type() == runtime::kNpu,
              "record_stream: expected an npu stream, but got ", stream);
  runtime::notify(&runtime::Watcher::kept_for, self.storage().data(), stream);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", TORCH_FN(empty));
  m.impl("empty_strided", TORCH_FN(empty_strided));
  m.impl("_efficientzerotensor", TORCH_FN(zero_tensor));
  m.impl("resize_", TORCH_FN(resize_));
  m.impl("set_", TORCH_FN(set_empty));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  m.impl("set_.source_Storage",
         static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  m.impl("_lazy_clone", TORCH_FN(lazy_clone));
  m.impl("record_stream", TORCH_FN(record_stream));
  m.impl("is_set_to", TORCH_FN(at::native::is_set_to));
}

}  // namespace softnpu::ops::THIS_FILE
