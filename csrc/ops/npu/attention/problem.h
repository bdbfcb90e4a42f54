// One attention, in tensors. Every attention operator fills this from its arguments. It checks all
// that the kernel takes on trust.
#pragma once

#include "kernels/attention.h"
#include "ops/define/arguments.h"

namespace softnpu::ops {

using kernels::Range;

enum class Lengths : uint8_t { each, cumulative };

// The rows of sequences that lie one after another. Cumulative lengths may end in zeros, which
// stand for empty sequences.
std::vector<Range> packed_ranges(std::string_view name, std::span<const int64_t> lengths,
                                 Lengths kind, int64_t rows);
// The first rows of each batch entry: all if there are no lengths. One length serves every entry.
std::vector<Range> leading_ranges(std::string_view name, std::span<const int64_t> lengths,
                                  int64_t batch, int64_t rows);

// The chip repeats each statistic along a last dimension of this size.
inline constexpr int64_t kStatisticCopies = 8;

// [batch, heads, queries, 1] in fp32. Without a sum, `maximum` is the logarithm of the whole sum.
struct SoftmaxStatistics {
  Tensor maximum;
  Tensor sum;

  Tensor log_sum() const { return maximum.add(sum.log()); }
};

// Views like the problem's own, to be filled.
struct AttentionGrads {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor products;  // optional, and zeros at first: fp32 [sequences, heads, queries, keys]
};

struct AttentionProblem {
  // [batch, heads, rows, width]. With pages, those are the batch entries of key and value.
  Tensor query;
  Tensor key;
  Tensor value;
  double scale = 1;
  kernels::Band band;
  double dropout = 0;
  uint64_t seed = 0;
  bool expects_backward = false;
  Tensor sinks;  // fp32 [heads]

  std::vector<kernels::Sequence> sequences;
  std::vector<int64_t> pages;  // [sequences, pages_per_sequence]; 0 where no key is
  int64_t pages_per_sequence = 0;
  bool paged = false;

  Tensor bias;  // [sequences, heads, queries, keys], where any size may be 1
  kernels::Bias bias_form;

  // The shapes fit each other. Of the functions here, only this works on fake tensors.
  void check_shapes() const;

  // A range of each for every sequence. Packed queries are all in batch entry 0.
  void set_sequences(std::span<const Range> queries, std::span<const Range> keys, bool packed);
  // The keys of each sequence, checked against a block table whose row they follow.
  std::vector<Range> read_pages(const Tensor& table, std::string_view lengths_name,
                                std::span<const int64_t> lengths, int64_t count);
  // Appends the rotary parts, [batch, heads, rows, width], to the queries and keys.
  void append_rope(const Tensor& query_rope, const Tensor& key_rope);

  // These need the sequences. A term may be larger than they are, and have 2 to 4 dimensions.
  void add_bias(std::string_view name, const Tensor& term);
  // Hides where `mask` is not 0, in the way that upstream's `sparse_mode` 0 to 4 says.
  void apply_mask(const Tensor& mask, int64_t sparse_mode, int64_t before, int64_t after);

  // Rows in no sequence get zeros.
  SoftmaxStatistics attend(const Tensor& out) const;
  void differentiate(const Tensor& out, const Tensor& grad_out, const SoftmaxStatistics& statistics,
                     const AttentionGrads& grads) const;

 private:
  kernels::Attention kernel_call(const Tensor& dense_sinks) const;
  void zero_unless_covered(const Tensor& result, Range kernels::Sequence::* rows) const;
};

}  // namespace softnpu::ops
