// What one rank means to do in a collective. Gloo compares nothing: a short message goes unnoticed,
// and a long one ends the process.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

namespace softnpu::distributed {

struct Intent {
  enum class Kind : uint8_t { barrier, broadcast, exchange, all_reduce, reduce_scatter };

  Kind kind;
  // A tensor for each rank, of which only the number of bytes counts. It may be undefined.
  at::TensorList received;
  at::TensorList sent;
  int64_t root = 0;
  // Of a reduction.
  c10d::ReduceOp::RedOpType op = c10d::ReduceOp::SUM;
  at::ScalarType dtype = at::kByte;

  // A CPU tensor, of one size on all ranks.
  at::Tensor encoded() const;
};

// Throws DistBackendError unless these, one from each rank, fit together.
void check_intents(at::TensorList encoded);

}  // namespace softnpu::distributed
