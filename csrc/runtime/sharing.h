// Device storages that other processes can see. Their bytes lie in a CPU storage, which PyTorch
// knows how to put in shared memory and send.
#pragma once

#include <c10/core/Storage.h>

#include <optional>

namespace softnpu::runtime {

// From now on `storage` uses the bytes of `host`, and has its size for good.
void place_in(const c10::Storage& storage, c10::Storage host);

// The CPU storage that `storage` was placed in, if any.
std::optional<c10::Storage> placement_of(const c10::Storage& storage);

}  // namespace softnpu::runtime
