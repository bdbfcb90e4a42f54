#include "graph/undo_log.h"

#include <ATen/EmptyTensor.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <cstring>
#include <ranges>

#include "bridge/excerpt.h"
#include "runtime/sync_debug.h"

namespace softnpu::graph {
namespace {

thread_local UndoLog* listener = nullptr;

// Nothing sees the operators that save and restore.
struct Unseen {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
  at::DisableRecordFunctionGuard observers;
  runtime::InsideKernel inside;
};

// The program may resize a storage before the capture ends.
bool fits(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                          tensor.storage_offset()) <= tensor.storage().nbytes();
}

// The tensor's bytes, each once, with one more dimension for those of an element.
at::Tensor bytes_of(const at::Tensor& tensor) {
  const int64_t width = tensor.element_size();
  c10::DimVector sizes;
  c10::DimVector strides;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    sizes.push_back(tensor.stride(dim) == 0 ? 1 : tensor.size(dim));
    strides.push_back(tensor.stride(dim) * width);
  }
  sizes.push_back(width);
  strides.push_back(1);
  return tensor.new_empty({0}, at::kByte)
      .set_(tensor.storage(), tensor.storage_offset() * width, sizes, strides);
}

struct Backup {
  explicit Backup(const at::Tensor& tensor)
      : bytes(bytes_of(tensor)), copy(bytes.to(at::kCPU, at::kByte, false, /*copy=*/true)) {}

  bool is_needed() const { return fits(bytes) && !bytes.cpu().equal(copy); }

  at::Tensor bytes;
  at::Tensor copy;
};

}  // namespace

UndoLog::Geometry UndoLog::geometry_of(const at::Tensor& tensor) {
  return {tensor.storage().unsafeGetStorageImpl(), tensor.itemsize(), tensor.storage_offset(),
          tensor.sizes().vec(), tensor.strides().vec()};
}

void UndoLog::run(const Traits& traits, const Stack& arguments,
                  c10::function_ref<bool(const at::Tensor&)> is_earlier,
                  c10::function_ref<void()> call) {
  const auto stop_listening = c10::make_scope_exit([&] {
    listener = nullptr;
    in_slots_.clear();
  });
  std::vector<std::pair<Geometry, Backup>> backups;
  for (const size_t index : traits.written) {
    core::for_each_tensor(arguments[index], [&](const at::Tensor& tensor) {
      if (!is_earlier(tensor) || tensor.numel() == 0 || !fits(tensor) ||
          saved_.contains(geometry_of(tensor)))
        return;
      const Unseen unseen;
      if (traits.writes == core::Writes::slots) {
        in_slots_.insert(tensor.storage().unsafeGetStorageImpl());
      } else if (traits.writes != core::Writes::by_index || !save_excerpt(arguments)) {
        backups.emplace_back(geometry_of(tensor), tensor);
      }
    });
  }
  listener = this;
  call();
  for (auto& [geometry, backup] : backups) {
    const Unseen unseen;
    // Most of what an unknown operator is given, it only reads.
    if (traits.writes == core::Writes::unknown && !backup.is_needed()) continue;
    saved_.insert(std::move(geometry));
    restorers_.emplace_back([backup = std::move(backup)] {
      if (fits(backup.bytes)) backup.bytes.copy_(backup.copy);
    });
  }
}

bool UndoLog::save_excerpt(Stack arguments) {
  const at::Tensor whole = arguments[0].toTensor().alias();  // which keeps its shape
  arguments[0] = whole;
  const std::optional<bridge::Excerpt> excerpt = bridge::Excerpt::of(arguments);
  if (!excerpt) return false;
  restorers_.emplace_back([whole, excerpt, part = excerpt->read()] {
    if (fits(whole)) excerpt->write(part);
  });
  return true;
}

UndoLog* UndoLog::listening_to(const at::Tensor& tensor) {
  const bool listens =
      listener != nullptr && listener->in_slots_.contains(tensor.storage().unsafeGetStorageImpl());
  return listens ? listener : nullptr;
}

void UndoLog::save_bytes(const c10::Storage& storage, const char* begin, size_t size) {
  const size_t offset = begin - static_cast<const char*>(storage.data());
  restorers_.emplace_back([storage, offset, bytes = std::vector(begin, begin + size)] {
    if (offset + bytes.size() <= storage.nbytes())
      std::memcpy(static_cast<char*>(storage.mutable_data()) + offset, bytes.data(), bytes.size());
  });
}

UndoLog* UndoLog::listening() { return listener; }

void UndoLog::save_bytes(std::shared_ptr<void> hold, std::span<const char> bytes) {
  // Memory that nothing can hold, as another library's, may be gone before the capture ends.
  if (!hold || bytes.empty()) return;
  restorers_.emplace_back(
      [hold = std::move(hold), to = bytes.data(), old = std::vector(bytes.begin(), bytes.end())] {
        std::ranges::copy(old, const_cast<char*>(to));
      });
}

void UndoLog::undo() {
  const Unseen unseen;
  for (const auto& restore : restorers_ | std::views::reverse) restore();
}

}  // namespace softnpu::graph
