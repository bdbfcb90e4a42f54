// softmax(scale * Q * K^T + bias) * V in tiles, so that memory is linear in the sequence length.
//
// A tile of scores is held transposed: a row for each key, and the queries along the vectors. The
// softmax then needs no sum across lanes, and its result is already a panel for the next product.
#pragma once

#include <limits>
#include <span>

#include "kernels/matrix.h"

namespace softnpu::kernels {

// A matrix for each batch entry and head. Either stride may be 0 to broadcast.
struct Heads {
  Matrix first;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;

  explicit operator bool() const { return static_cast<bool>(first); }
  Matrix at(int64_t batch, int64_t head) const {
    return first.shifted(batch * batch_stride + head * head_stride);
  }
};

// Rows of one batch entry that attend to each other. Packed sequences share an entry. Rows in no
// sequence are neither read nor written.
struct Sequence {
  int64_t batch;
  Range queries;
  Range keys;
};

// A query sees the keys from `before` places ahead of its own position to `after` places past it.
struct Band {
  static constexpr int64_t kUnlimited = std::numeric_limits<int32_t>::max();

  int64_t before = kUnlimited;
  int64_t after = kUnlimited;
  bool aligns_ends =
      false;  // the last query stands at the last key, and not the first at the first
};

// A query that sees no key gives zeros, a maximum of -infinity and a sum of 0.
struct Attention {
  std::span<const Sequence> sequences;
  int64_t heads;
  int64_t key_heads;  // divides `heads`; neighbouring heads share one
  Heads query;        // [queries, width]
  Heads key;          // [keys, width]
  Heads value;        // [keys, value width]
  Heads bias;         // optional; [queries, keys] from each sequence's start, by sequence and head
  Heads out;          // [queries, value width]
  Heads maximum;      // [queries, 1] in fp32: the largest score
  Heads sum;          // [queries, 1] in fp32: the sum of exp(score - maximum)
  float scale;
  Band band;
  float dropout = 0;  // the probability of dropping a weight
  uint64_t seed = 0;
};
SOFTNPU_KERNEL(attention_forward, Attention);

struct AttentionBackward {
  // Its results are read. If `sum` is absent, `maximum` is the logarithm of the sum of exp(score).
  Attention forward;
  Heads grad_out;
  Heads grad_query;
  Heads grad_key;
  Heads grad_value;
};
SOFTNPU_KERNEL(attention_backward, AttentionBackward);

}  // namespace softnpu::kernels
