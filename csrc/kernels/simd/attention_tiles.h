// What attention's forward and backward passes share: one head's problem, and its tiles of scores.
#pragma once

#include "kernels/attention.h"
#include "kernels/scratch.h"
#include "kernels/simd/math.h"
#include "kernels/simd/tile.h"

namespace softnpu::kernels::SOFTNPU_ISA {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Keys in a tile: whole register tiles, whole squares, and with kTileCols queries at most 24 KiB.
inline constexpr int64_t kKeyBlock = 96;
// Multiply-adds that pay for waking a thread.
inline constexpr int64_t kAttentionGrain = 1 << 16;

inline Range overlap(Range a, Range b) {
  return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
}

// Hands out parts of the calling thread's scratch memory.
class Arena {
 public:
  explicit Arena(int64_t floats) : next_(thread_scratch(Slot::caller, floats)) {}

  float* take(int64_t floats) { return std::exchange(next_, next_ + round_up(floats, 16)); }
  Matrix take(int64_t rows, int64_t cols) {
    return fp32_matrix(take(rows * padded_stride(cols)), rows, cols, padded_stride(cols));
  }

 private:
  float* next_;
};

// `source` itself if the tiles can read it, or else a copy in `buffer`.
inline Matrix readable(const Matrix& source, const Matrix& buffer) {
  if (source.has_fp32_rows() && source.row_stride % 256 != 0) return source;
  const Matrix copy = buffer.row_range({0, source.rows});
  convert({source, copy});
  return copy;
}

// What to subtract before exp. With no visible key, -infinity would give NaN.
SOFTNPU_INLINE inline Vec exp_offset(Vec maximum) {
  return select(maximum == Vec(-kInfinity), Vec(0.F), maximum);
}

// One head of one sequence. Queries and keys count from the sequence's start.
class Head {
 public:
  Head(const Attention& call, int64_t sequence, int64_t head)
      : call_(call),
        sequence_(call.sequences[sequence]),
        head_(head),
        key_head_(head / (call.heads / call.key_heads)),
        bias_(call.bias.at(sequence, head)),
        shift_(call.band.aligns_ends ? sequence_.keys.size() - sequence_.queries.size() : 0),
        salt_(call.seed + (sequence * call.heads + head) * 0x9e3779b97f4a7c15) {}

  Matrix by_query(const Heads& heads) const {
    return heads.at(sequence_.batch, head_).row_range(sequence_.queries);
  }
  Matrix by_key(const Heads& heads) const {
    return heads.at(sequence_.batch, key_head_).row_range(sequence_.keys);
  }
  const Matrix& bias() const { return bias_; }

  // The keys that any of the queries sees, and the reverse.
  Range keys_seen_by(Range queries) const {
    return overlap(
        {queries.begin + shift_ - call_.band.before, queries.end + shift_ + call_.band.after},
        {0, sequence_.keys.size()});
  }
  Range queries_seeing(Range keys) const {
    return {keys.begin - shift_ - call_.band.after, keys.end - shift_ + call_.band.before};
  }

  // Turns products K * Q^T into scores: scales them, adds the bias and hides what is outside the
  // band. `buffer` is as large as the tile.
  void finish_scores(const Matrix& tile, Range keys, Range queries, const Matrix& buffer) const;

  // For `key` and kLanes queries from `query`: 0 where the weight is dropped, else 1 / (1 - p).
  // It is a hash of the position, so the backward pass finds it again.
  SOFTNPU_INLINE Vec dropout_factors(int64_t key, int64_t query) const {
    using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));
    const auto scramble = [](Bits bits) SOFTNPU_INLINE {
      bits = (bits ^ (bits >> 16)) * 0x7feb352dU;
      bits = (bits ^ (bits >> 15)) * 0x846ca68bU;
      return bits ^ (bits >> 16);
    };
    Bits queries;
    for (int lane = 0; lane < kLanes; ++lane) queries[lane] = static_cast<uint32_t>(query + lane);
    const Bits by_query =
        scramble(queries + static_cast<uint32_t>(salt_)) ^ static_cast<uint32_t>(salt_ >> 32);
    const Bits bits = scramble(by_query + static_cast<uint32_t>(key) * 0x9e3779b9U);
    // 23 random bits as the fraction of a number in [1, 2).
    const Bits uniform = (bits >> 9) | 0x3f800000U;
    return (Vec::loadu(&uniform) >= Vec(1 + call_.dropout)) & Vec(1 / (1 - call_.dropout));
  }

 private:
  const Attention& call_;
  Sequence sequence_;
  int64_t head_;
  int64_t key_head_;
  Matrix bias_;
  int64_t shift_;
  uint64_t salt_;
};

// Multiply-adds in one of the products, without regard to the band.
int64_t attention_work(const Attention& call);

// For so few queries that they would leave most lanes of a tile empty, as in decoding.
inline constexpr int64_t kFewQueries = kLanes / 4;
void attend_with_few_queries(const Attention& call, int64_t sequence, Range heads);

}  // namespace softnpu::kernels::SOFTNPU_ISA
