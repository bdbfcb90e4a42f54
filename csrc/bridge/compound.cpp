#include "bridge/compound.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/native/SparseTensorUtils.h>
#include <ATen/quantized/QTensorImpl.h>
#include <ATen/quantized/Quantizer.h>

#include "runtime/allocator.h"
#include "runtime/device.h"

namespace softnpu::bridge {
namespace {

using at::sparse::get_sparse_impl;
using at::sparse_csr::get_sparse_csr_impl;
using c10::DispatchKey;

c10::DispatchKeySet keys_for(DispatchKey functionality, const at::Tensor& part) {
  const auto backend =
      part.is_cpu() ? c10::BackendComponent::CPUBit : c10::BackendComponent::PrivateUse1Bit;
  return c10::DispatchKeySet(c10::toRuntimePerBackendFunctionalityKey(functionality, backend));
}

void set_coo(const at::Tensor& target, const at::Tensor& model, const at::Tensor& indices,
             const at::Tensor& values) {
  const at::SparseTensorImpl& from = *get_sparse_impl(model);
  at::SparseTensorImpl& to = *get_sparse_impl(target);
  to.raw_resize_(from.sparse_dim(), from.dense_dim(), from.sizes());
  to.set_indices_and_values_unsafe(indices, values);
  to.set_coalesced(from.coalesced());
}

at::Tensor convert_coo(const at::Tensor& model, PartConverter convert) {
  const at::Tensor values = convert(get_sparse_impl(model)->values());
  const runtime::DeviceScope scope(values.device());
  at::Tensor result = at::detail::make_tensor<at::SparseTensorImpl>(
      keys_for(DispatchKey::Sparse, values), model.dtype());
  set_coo(result, model, convert(get_sparse_impl(model)->indices()), values);
  return result;
}

at::Tensor convert_compressed(const at::Tensor& model, PartConverter convert) {
  const at::SparseCsrTensorImpl& from = *get_sparse_csr_impl(model);
  const at::Tensor values = convert(from.values());
  at::Tensor result = at::detail::make_tensor<at::SparseCsrTensorImpl>(
      keys_for(DispatchKey::SparseCsr, values), values.device(), model.layout(), model.dtype());
  get_sparse_csr_impl(result)->set_member_tensors(
      convert(from.compressed_indices()), convert(from.plain_indices()), values, model.sizes());
  return result;
}

// The sizes, strides and offsets are CPU tensors on every device.
at::Tensor convert_nested(const at::Tensor& model, PartConverter convert) {
  const at::native::NestedTensorImpl& from = *at::native::get_nested_tensor_impl(model);
  return at::detail::make_tensor<at::native::NestedTensorImpl>(
      convert(from.get_unsafe_storage_as_tensor()), from.get_nested_sizes(),
      from.get_nested_strides(), from.get_storage_offsets());
}

// A quantizer's scales stay on the CPU for every device. They are copied, because the kernel may
// have made them in device memory, which a later call would take for its own fresh result.
at::QuantizerPtr host_quantizer(const at::Tensor& model) {
  at::QuantizerPtr quantizer = at::get_qtensorimpl(model)->quantizer();
  if (!model.is_cpu() || quantizer->qscheme() == at::kPerTensorAffine) return quantizer;
  const auto* channels = dynamic_cast<at::PerChannelAffineQuantizer*>(quantizer.get());
  if (channels == nullptr) return quantizer;
  const runtime::RedirectHostAllocations on_host(false);
  return at::make_per_channel_affine_quantizer(channels->scales().clone(),
                                               channels->zero_points().clone(), channels->axis(),
                                               model.scalar_type());
}

at::Tensor convert_quantized(const at::Tensor& model, PartConverter convert) {
  // The part is the same bytes, without the quantizer.
  at::Tensor bytes = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(model.storage()), keys_for(DispatchKey::Dense, model), model.dtype());
  bytes.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                     model.storage_offset());
  bytes = convert(bytes);
  at::Tensor result = at::detail::make_tensor<at::QTensorImpl>(
      c10::Storage(bytes.storage()), keys_for(DispatchKey::Quantized, bytes), model.dtype(),
      host_quantizer(model));
  result.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                      model.storage_offset());
  return result;
}

}  // namespace

at::Tensor convert_parts(const at::Tensor& model, PartConverter convert) {
  if (model.is_sparse()) return convert_coo(model, convert);
  if (at::sparse_csr::is_sparse_compressed(model)) return convert_compressed(model, convert);
  if (model.is_nested()) return convert_nested(model, convert);
  TORCH_CHECK_NOT_IMPLEMENTED(model.is_quantized(), "The npu device has no tensors of layout ",
                              model.layout());
  return convert_quantized(model, convert);
}

void assign_parts(const at::Tensor& target, const at::Tensor& source) {
  if (target.is_sparse()) {
    set_coo(target, source, get_sparse_impl(source)->indices(), get_sparse_impl(source)->values());
  } else if (at::sparse_csr::is_sparse_compressed(target)) {
    const at::SparseCsrTensorImpl& from = *get_sparse_csr_impl(source);
    get_sparse_csr_impl(target)->set_layout(source.layout());
    get_sparse_csr_impl(target)->set_member_tensors(from.compressed_indices(), from.plain_indices(),
                                                    from.values(), source.sizes());
  } else if (target.is_quantized()) {
    at::QTensorImpl& to = *at::get_qtensorimpl(target);
    to.set_storage_keep_dtype(source.storage());
    to.set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
    to.set_quantizer_(at::get_qtensorimpl(source)->quantizer());
  }
  // No operator changes a nested tensor's structure in place.
}

}  // namespace softnpu::bridge
