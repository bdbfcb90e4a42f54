// What the program that links the kernels must define. They start no thread of their own, so a
// process has one pool, whichever runtime that is built on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "kernels/function_ref.h"

namespace softnpu::kernels::host {

// How many threads a call from this thread may use. One inside a parallel region.
int64_t available_threads();

// Calls body(share) for each share below `shares`, on the pool. It passes on what the body throws.
void run_shares(int64_t shares, FunctionRef<void(int64_t)> body);

// Calls body(index, threads) on every thread of the pool at the same time. The body does not throw.
void run_on_every_thread(FunctionRef<void(int64_t, int64_t)> body);

enum class Memory : uint8_t {
  device,  // counts against the current device
  cpu,     // for a call on CPU operands, which must start no device
  thread,  // outlives the call, until its thread ends
};

struct Allocation {
  void* data = nullptr;
  std::unique_ptr<void, void (*)(void*)> owner{nullptr, nullptr};
};

// Aligned to 64 bytes, and not initialised. Throws if the memory has run out.
Allocation allocate(Memory memory, size_t bytes);

}  // namespace softnpu::kernels::host
