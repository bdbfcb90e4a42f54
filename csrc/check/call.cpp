#include "check/call.h"

#include "runtime/device.h"
#include "runtime/pinned_memory.h"
#include "runtime/stream.h"

namespace softnpu::check {

Placement placement_of(Values arguments) {
  using Key = c10::DispatchKey;
  // Not the wrapper of torch.func.grad, whose further calls no observer sees.
  constexpr c10::DispatchKeySet kWrappers(
      {Key::Python, Key::Functionalize, Key::FuncTorchBatched, Key::Batched});
  Placement placement;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    placement.is_wrapped |= tensor.key_set().has_any(kWrappers);
    if (placement.is_wrapped || !tensor.is_privateuseone()) return;
    if (!placement.device) placement.device = tensor.device().index();
    placement.has_float64 |= tensor.scalar_type() == at::kDouble;
  });
  for (const c10::IValue& value : arguments) {
    if (placement.device || !value.isDevice() || !value.toDevice().is_privateuseone()) continue;
    const c10::Device named = value.toDevice();
    // A device that does not exist is the operator's error to raise.
    if (named.index() < runtime::device_count())
      placement.device = named.has_index() ? named.index() : runtime::current_device();
  }
  return placement;
}

const void* block_under(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (impl.layout() != at::kStrided || impl.is_nested() || !impl.has_storage() || impl.numel() == 0)
    return nullptr;
  return impl.unsafe_storage().data();
}

Endpoint::Endpoint(const at::Tensor& tensor)
    : device(tensor.device()),
      region(block_under(tensor) != nullptr ? std::optional(Region(*tensor.unsafeGetTensorImpl()))
                                            : std::nullopt),
      is_contiguous(region && tensor.is_contiguous()),
      is_pinned(region && device.is_cpu() && runtime::is_pinned(region->begin)) {}

Action Call::action(std::optional<c10::DeviceIndex> where, bool writes) const {
  return {location.site, op != nullptr ? op->name.c_str() : "",
          where ? std::optional(runtime::current_stream(*where)) : std::nullopt, writes};
}

}  // namespace softnpu::check
