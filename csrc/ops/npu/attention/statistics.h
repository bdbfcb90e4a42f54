// The softmax's statistics as callers see them: [batch, heads, queries, 8], or [tokens, heads, 8]
// for packed sequences.
#pragma once

#include "ops/npu/attention/problem.h"

namespace softnpu::ops {

class StatisticsFormat {
 public:
  // For sequences that are not packed.
  StatisticsFormat() = default;
  // Despite the shape, the chip stores a packed sequence's statistics head by head, unless
  // `by_token`. `sequences` is empty on fake tensors.
  StatisticsFormat(std::vector<Range> sequences, bool by_token)
      : packed_(true), by_token_(by_token), sequences_(std::move(sequences)) {}

  // To and from [batch, heads, queries, 1].
  Tensor write(const Tensor& statistic) const;
  Tensor read(std::string_view name, const Tensor& stored) const;

 private:
  // For each token and head, the row at which it is stored.
  Tensor stored_rows(int64_t tokens, int64_t heads, c10::Device device) const;

  bool packed_ = false;
  bool by_token_ = true;
  std::vector<Range> sequences_;
};

}  // namespace softnpu::ops
