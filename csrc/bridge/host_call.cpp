#include "bridge/host_call.h"

#include "bridge/alias.h"
#include "bridge/compound.h"

namespace softnpu::bridge {

void throw_mixed_devices(std::string_view op, c10::Device first, c10::Device second) {
  TORCH_CHECK(false,
              "Expected all tensors to be on the same device, but found at least two devices, ",
              first, " and ", second, "! (when checking the arguments of ", op, ")");
}

void HostCall::note_device(c10::Device device) {
  if (device.type() == runtime::kNpu && !device_) {
    device_ = device;
  } else if (device != device_) {
    stray_device_ = device;
  }
}

c10::Device HostCall::device() const {
  if (target_ && !target_->is_cpu()) return *target_;
  const c10::Device device =
      device_.value_or(c10::Device(runtime::kNpu, runtime::current_device()));
  if (stray_device_ && !target_) throw_mixed_devices(op_, device, *stray_device_);
  return device;
}

c10::Device HostCall::lend(c10::Device device) {
  if (device.is_cpu()) target_ = device;
  if (device.type() != runtime::kNpu) return device;
  target_ = c10::Device(runtime::kNpu, runtime::checked_index(device.index()));
  return c10::kCPU;
}

at::Tensor HostCall::lend_compound(const at::Tensor& tensor, Use use) {
  for (const auto& [written, alias] : written_compounds_) {
    if (written.is_same(tensor)) return alias;
  }
  at::Tensor alias = convert_parts(tensor, [&](const at::Tensor& part) { return lend(part, use); });
  // A few sparse kernels keep what backward needs only if they see this flag.
  if (tensor.requires_grad() && !alias.is_inference()) alias.set_requires_grad(true);
  if (use == Use::write) written_compounds_.emplace_back(tensor, alias);
  return alias;
}

c10::Storage HostCall::alias_storage(const at::Tensor& tensor, bool written) const {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  const void* data = written ? storage.mutable_data() : storage.data();
  for (const Loan& loan : loans_) {
    // The data differs when writing has just ended a copy-on-write.
    if (loan.tensor.storage().is_alias_of(tensor.storage()) && loan.storage.data() == data) {
      return loan.storage;
    }
  }
  return host_alias(storage, written);
}

at::Tensor HostCall::lend(const at::Tensor& tensor, Use use) {
  if (!tensor.defined()) return tensor;
  const c10::Device device = tensor.device();
  if (device.type() != runtime::kNpu) {
    const bool welcome =
        device.is_cpu() && (use == Use::index || (use == Use::read && tensor.dim() == 0));
    if (!welcome) note_device(device);
    return tensor;
  }
  note_device(device);
  if (is_compound(tensor)) return lend_compound(tensor, use);

  const bool written = use == Use::write;
  c10::Storage storage = alias_storage(tensor, written);
  for (Loan& loan : loans_) {
    if (loan.tensor.is_same(tensor) && loan.storage.is_alias_of(storage)) {
      loan.written |= written;
      return loan.alias;
    }
  }
  if (!writes_) return host_alias(tensor, std::move(storage));
  loans_.push_back({tensor, host_alias(tensor, storage), storage, written});
  return loans_.back().alias;
}

HostCall::Scope::Scope(const HostCall& call)
    : device_(call.device()),
      allocations_(call.target_ != c10::Device(c10::kCPU)),
      keys_(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset) {}

void HostCall::write_back() {
  for (const Loan& loan : loans_) {
    if (!loan.written) continue;
    c10::TensorImpl& tensor = *loan.tensor.unsafeGetTensorImpl();
    const c10::TensorImpl& alias = *loan.alias.unsafeGetTensorImpl();
    take_over_resize(*tensor.storage().unsafeGetStorageImpl(),
                     *loan.storage.unsafeGetStorageImpl());
    if (!alias.storage().is_alias_of(loan.storage))
      tensor.set_storage_keep_dtype(device_storage(alias, device()));
    if (tensor.sizes() != alias.sizes() || tensor.strides() != alias.strides() ||
        tensor.storage_offset() != alias.storage_offset()) {
      tensor.set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
    }
    if (tensor.is_conj() != alias.is_conj()) tensor._set_conj(alias.is_conj());
  }
  for (const auto& [tensor, alias] : written_compounds_) {
    assign_parts(tensor,
                 convert_parts(alias, [&](const at::Tensor& part) { return reclaim(part); }));
  }
}

at::Tensor HostCall::reclaim(at::Tensor host) const {
  if (!host.defined() || !host.is_cpu() || target_ == c10::Device(c10::kCPU)) return host;
  if (is_compound(host)) {
    for (const auto& [tensor, alias] : written_compounds_) {
      if (alias.is_same(host)) return tensor;
    }
    return convert_parts(host, [&](const at::Tensor& part) { return reclaim(part); });
  }
  for (const Loan& loan : loans_) {
    if (loan.alias.is_same(host)) return loan.tensor;
  }
  return device_tensor(std::move(host), device());
}

}  // namespace softnpu::bridge
