// Where the tokens of each sequence lie, for the operators that choose keys and attend to them.
#pragma once

#include "ops/define/arguments.h"
#include "ops/npu/attention/problem.h"

namespace softnpu::ops {

// Tensors are [batch, length, ...], [tokens, ...] if packed, or [blocks, block_size, ...] if paged.
// Only `read` needs data.
class TokenLayout {
 public:
  explicit TokenLayout(const Arguments& args);

  struct Sequence {
    // Of the first keys, this many are not hidden from that query.
    int64_t visible(int64_t query) const;

    Range queries;               // among the rows of `query_rows`
    std::vector<int64_t> slots;  // of its keys, for `key_rows`
    bool is_causal;
  };
  std::vector<Sequence> read() const;

  // The shape of `query` or `key` with other dimensions after those of the tokens.
  at::SymDimVector query_shape(c10::SymIntArrayRef rest) const;
  at::SymDimVector key_shape(c10::SymIntArrayRef rest) const;

  Tensor query_rows(const Tensor& tensor) const { return tensor.flatten(0, query_dims_ - 1); }
  Tensor key_rows(const Tensor& tensor, std::span<const int64_t> slots) const;

 private:
  std::vector<int64_t> lengths(std::string_view name) const;
  std::vector<Range> flat_ranges(std::string_view name, const Tensor& tensor, int64_t dims) const;

  const Arguments& args_;
  int64_t query_dims_;  // how many dimensions count tokens
  int64_t key_dims_;
  bool paged_;
};

}  // namespace softnpu::ops
