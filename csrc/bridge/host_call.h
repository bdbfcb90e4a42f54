// One call of a CPU kernel on device tensors: lend the arguments, run the kernel in a Scope, write
// back what it changed besides data, and reclaim the results.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include <optional>

#include "runtime/allocator.h"
#include "runtime/device.h"

namespace softnpu::bridge {

enum class Use : uint8_t {
  read,   // must be on the device, unless it has no dimensions
  index,  // read; may be on the CPU
  write,
};

// Throws PyTorch's usual error.
[[noreturn]] void throw_mixed_devices(std::string_view op, c10::Device first, c10::Device second);

class HostCall {
 public:
  // In a call that writes to an argument, aliases share storages as their tensors do, so that the
  // kernel's overlap checks work.
  HostCall(std::string_view op, bool writes) : op_(op), writes_(writes) {}

  at::Tensor lend(const at::Tensor& tensor, Use use);

  // For a device argument, as a factory has. It names where the results go.
  c10::Device lend(c10::Device device);

  // Known once an argument on it has been lent.
  c10::Device device() const;

  // The CPU kernel runs on the call's device memory, and below autograd and autocast.
  class Scope {
   public:
    explicit Scope(const HostCall& call);

   private:
    runtime::DeviceScope device_;
    runtime::RedirectHostAllocations allocations_;
    c10::impl::ExcludeDispatchKeyGuard keys_;
  };

  // Gives written tensors the shapes and storages that the kernel gave their aliases.
  void write_back();

  // The device tensor for a result.
  at::Tensor reclaim(at::Tensor host) const;

 private:
  struct Loan {
    at::Tensor tensor;
    at::Tensor alias;
    c10::Storage storage;  // the alias's when it was lent
    bool written;
  };

  void note_device(c10::Device device);
  at::Tensor lend_compound(const at::Tensor& tensor, Use use);
  c10::Storage alias_storage(const at::Tensor& tensor, bool written) const;

  std::string_view op_;
  bool writes_;
  std::optional<c10::Device> device_;
  std::optional<c10::Device> stray_device_;
  std::optional<c10::Device> target_;
  c10::SmallVector<Loan, 4> loans_;                                   // only in a call that writes
  std::vector<std::pair<at::Tensor, at::Tensor>> written_compounds_;  // each with its alias
};

}  // namespace softnpu::bridge
