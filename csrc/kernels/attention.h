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
  uint64_t first_weight = 0;  // dropout numbers the weights by sequence, head, query and key
};

// Sets each `first_weight`, and returns the number of weights.
inline uint64_t number_weights(std::span<Sequence> sequences, int64_t heads) {
  uint64_t count = 0;
  for (Sequence& sequence : sequences) {
    sequence.first_weight = count;
    count += heads * sequence.queries.size() * sequence.keys.size();
  }
  return count;
}

// Keys and values in the pages of a cache, which stand where their batch entries would.
struct Paging {
  const int64_t* table = nullptr;  // [sequences, pages_per_sequence]; null without paging
  int64_t pages_per_sequence = 0;
};

// Added to the scaled scores. Its batch entries are the sequences.
struct Bias {
  Heads values;           // [queries, keys]; optional
  bool absolute = false;  // it counts from the batch entry's first rows, and not the sequence's
  // Each value serves a block of this many queries and keys. Not with `absolute`.
  int64_t block_queries = 1;
  int64_t block_keys = 1;
};

// A query sees the keys from `before` places ahead of its own position to `after` places past it.
struct Band {
  static constexpr int64_t kUnlimited = std::numeric_limits<int32_t>::max();

  int64_t before = kUnlimited;
  int64_t after = kUnlimited;
  // The last query stands at the last key, and not the first at the first.
  bool aligns_ends = false;
};

// A query that sees no key gives zeros, a maximum of -infinity and a sum of 0.
struct Attention {
  std::span<const Sequence> sequences;
  int64_t heads;
  int64_t key_heads;  // divides `heads`; neighbouring heads share one
  Heads query;        // [queries, width]
  Heads key;          // [keys, width]
  Heads value;        // [keys, value width]
  Heads out;          // [queries, value width]
  Heads maximum;      // [queries, 1] in fp32: the largest score
  Heads sum;          // [queries, 1] in fp32: the sum of exp(score - maximum)
  float scale;
  Paging paging;  // forward only
  Bias bias;
  const float* sinks = nullptr;  // optional, by head: one more score, whose value is zero
  Band band;
  float dropout = 0;  // the probability of dropping a weight
  uint64_t seed = 0;
  // Then the scores are summed in the backward pass's order, so that its weights add up to 1.
  bool expects_backward = false;
};
SOFTNPU_KERNEL(attention_forward, Attention);

struct AttentionBackward {
  // Its results are read. If `sum` is absent, `maximum` is the logarithm of the sum of exp(score).
  Attention forward;
  Heads grad_out;
  Heads grad_query;
  Heads grad_key;
  Heads grad_value;
  // Optional: of Q * K^T, by sequence, in fp32. What the band hides may be left unwritten.
  Heads grad_products;
};
SOFTNPU_KERNEL(attention_backward, AttentionBackward);

// Which weights attention keeps: a bit for each, from the lowest bit of the first byte.
struct DropoutMask {
  std::span<uint8_t> bits;  // a multiple of 2 bytes
  float dropout;
  uint64_t seed;
};
SOFTNPU_KERNEL(dropout_mask, DropoutMask);

}  // namespace softnpu::kernels
