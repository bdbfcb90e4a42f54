// The base classes of a backend of torch.distributed.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "compat/version.h"

namespace softnpu::compat {

#if SOFTNPU_TORCH_SINCE(2, 9)
using c10d::Backend;
using c10d::Work;
using BackendOptions = c10d::Backend::Options;
#else
// These torches never call the added methods.
class Work : public c10d::Work {
 public:
  using c10d::Work::Work;

  virtual void blockCurrentStream() = 0;
};

class Backend : public c10d::Backend {
 public:
  using c10d::Backend::Backend;

  virtual c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                                  const std::vector<int>& ranks,
                                                  const c10::intrusive_ptr<Options>& options) = 0;
  virtual c10::intrusive_ptr<Options> getBackendOptions() = 0;
  virtual void setTimeout(std::chrono::milliseconds timeout) = 0;
};

struct BackendOptions : c10d::Backend::Options {
  using Options::Options;

  std::string group_name;
  std::vector<uint64_t> global_ranks_in_group;
};
#endif

#if SOFTNPU_TORCH_SINCE(2, 13)
using PreMulSumFactor = c10d::PreMulSumSupplement;
#else
using PreMulSumFactor = c10d::NCCLPreMulSumSupplement;
#endif

// Before torch 2.8, some kinds of options do not say, and the caller always waits for itself.
template <class Options>
bool is_asynchronous(const Options& options) {
  if constexpr (requires { options.asyncOp; }) return options.asyncOp;
  return true;
}

template <class Options>
Options synchronous_options() {
  Options options;
  if constexpr (requires { options.asyncOp; }) options.asyncOp = false;
  return options;
}

// What that makes of a request, for an error's message.
inline constexpr const char* kAsynchronousRequest =
    SOFTNPU_TORCH_SINCE(2, 8) ? "an asynchronous collective" : "before torch 2.8, a collective";

}  // namespace softnpu::compat
