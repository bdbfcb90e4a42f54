// Applies the dtype rules around one kernel.
#pragma once

#include <span>

#include "bridge/excerpt.h"
#include "bridge/plan.h"

namespace softnpu::bridge {

class DtypeAdapter {
 public:
  // Replaces the arguments that the kernel would refuse, or would serve badly.
  DtypeAdapter(const Plan& plan, std::span<c10::IValue> arguments);

  // Rounds the results, and the arguments that the kernel wrote.
  void finish(std::span<c10::IValue> results) const;

 private:
  at::Tensor widen(at::Tensor tensor, const Parameter& parameter);

  struct StandIn {
    at::Tensor original;
    at::Tensor wide;
  };

  std::optional<at::ScalarType> result_dtype_;  // real; set only if anything is widened
  std::optional<at::ScalarType> weight_dtype_;
  at::ScalarType compute_dtype_ = at::kFloat;
  std::vector<StandIn> written_;
  // Adding one row to a table widens only that row. With the table.
  std::optional<std::pair<Excerpt, at::Tensor>> excerpted_;
};

}  // namespace softnpu::bridge
