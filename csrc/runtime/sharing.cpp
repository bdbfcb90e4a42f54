#include "runtime/sharing.h"

#include "runtime/device.h"

namespace softnpu::runtime {
namespace {

void release_host(void* host) { delete static_cast<c10::Storage*>(host); }

}  // namespace

void place_in(const c10::Storage& storage, c10::Storage host) {
  TORCH_CHECK(storage.device_type() == kNpu && host.device().is_cpu(),
              "Expected an npu storage and a CPU storage");
  void* data = host.mutable_data();
  storage.set_nbytes(host.nbytes());
  storage.set_data_ptr_noswap(
      {data, new c10::Storage(std::move(host)), release_host, storage.device()});
  storage.unsafeGetStorageImpl()->set_resizable(false);
}

std::optional<c10::Storage> placement_of(const c10::Storage& storage) {
  const auto* host = storage.data_ptr().cast_context<c10::Storage>(release_host);
  return host != nullptr ? std::optional(*host) : std::nullopt;
}

}  // namespace softnpu::runtime
