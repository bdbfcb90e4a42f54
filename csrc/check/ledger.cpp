#include "check/ledger.h"

#include <algorithm>

#include "runtime/block.h"

namespace softnpu::check {
namespace {

using runtime::in_units;

constexpr size_t kTensorsNamed = 5;

}  // namespace

void Ledger::add(const void* block, c10::DeviceIndex device, size_t bytes, const Action& made_by) {
  entries_.try_emplace(block, Entry{{made_by, in_units(bytes)}, device});
}

void Ledger::describe(const void* block, const c10::TensorImpl& tensor, bool is_narrowed) {
  const auto found = entries_.find(block);
  if (found == entries_.end() || found->second.counts) return;
  Entry& entry = found->second;
  entry.tensor.dtype = tensor.dtype().toScalarType();
  entry.tensor.shape.assign(tensor.sizes().begin(), tensor.sizes().end());
  if (is_narrowed && entry.tensor.dtype == c10::kDouble &&
      !std::exchange(entry.is_narrowed, true)) {
    entry.tensor.bytes = in_units(entry.tensor.bytes / 2);
  }
}

std::optional<c10::DeviceIndex> Ledger::count(const void* block) {
  const auto found = entries_.find(block);
  if (found == entries_.end() || std::exchange(found->second.counts, true)) return std::nullopt;
  Account& changed = account(found->second.device);
  changed.live += found->second.tensor.bytes;
  changed.peak = std::max(changed.peak, changed.live);
  return found->second.device;
}

void Ledger::remove(const void* block) {
  const auto entry = entries_.extract(block);
  if (!entry || !entry.mapped().counts) return;
  Account& changed = account(entry.mapped().device);
  changed.live -= entry.mapped().tensor.bytes;
  changed.lowest = std::min(changed.lowest, changed.live);
}

bool Ledger::is_narrowed(const void* block) const {
  const auto found = entries_.find(block);
  return found != entries_.end() && found->second.is_narrowed;
}

std::vector<LiveTensor> Ledger::largest(c10::DeviceIndex device) const {
  std::vector<const LiveTensor*> all;
  for (const auto& [block, entry] : entries_) {
    if (entry.device == device && entry.counts) all.push_back(&entry.tensor);
  }
  // By site as well, so that the report does not depend on addresses.
  std::ranges::sort(all, [](const LiveTensor* a, const LiveTensor* b) {
    return std::tie(b->bytes, a->made_by.site) < std::tie(a->bytes, b->made_by.site);
  });
  std::vector<LiveTensor> named;
  for (size_t i = 0; i < std::min(all.size(), kTensorsNamed); ++i) named.push_back(*all[i]);
  return named;
}

}  // namespace softnpu::check
