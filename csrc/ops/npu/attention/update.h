#pragma once

#include <ATen/core/Tensor.h>

namespace softnpu::ops {

struct PartialAttention {
  at::Tensor out;      // [..., width]
  at::Tensor log_sum;  // [...], in fp32
};

// Attention over all the keys, from that over each part of them.
PartialAttention join_attention(at::TensorList outs, at::TensorList log_sums);

}  // namespace softnpu::ops
