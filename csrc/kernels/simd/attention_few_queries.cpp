// Attention as in decoding. The queries of all heads that share keys form one small matrix, the
// keys lie along the vectors, and keys and values are read once, where they are.
#include "kernels/simd/attention_tiles.h"
#include "kernels/simd/gemm_parts.h"
#include "kernels/simd/row_sums.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

constexpr int64_t kLongKeyBlock = 512;

struct Running {
  float* maximum;
  float* sum;
  float* out;
  int64_t value_width;
};

// Turns one query's scores into weights, and shrinks what has been summed if the maximum grew.
void exponentiate(float* scores, int64_t count, const Running& running) {
  const float maximum = std::max(*running.maximum, max_of(scores, count));
  const float offset = maximum == -kInfinity ? 0 : maximum;
  const float shrink = std::exp(*running.maximum - offset);
  *running.maximum = maximum;
  *running.sum = *running.sum * shrink + sum_over(count, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
    const Vec weight = exp(load_vec(scores + i, lanes) - Vec(offset));
    store_vec(scores + i, weight, lanes);
    return weight;
  });
  for (int64_t i = 0; i < running.value_width; ++i) running.out[i] *= shrink;
}

void finish_scores(const Head& head, int64_t query, Range keys, float* scores, float* buffer) {
  if (head.bias()) {
    convert({head.bias().block({query, query + 1}, keys), fp32_matrix(buffer, 1, keys.size(), 0)});
    for (int64_t i = 0; i < keys.size(); ++i) scores[i] += buffer[i];
  }
  const Range seen = head.keys_seen_by({query, query + 1}).shifted(-keys.begin);
  std::fill(scores, scores + std::clamp<int64_t>(seen.begin, 0, keys.size()), -kInfinity);
  std::fill(scores + std::clamp<int64_t>(seen.end, 0, keys.size()), scores + keys.size(),
            -kInfinity);
}

}  // namespace

void attend_with_few_queries(const Attention& call, int64_t sequence, Range heads) {
  const int64_t queries = call.sequences[sequence].queries.size();
  const int64_t rows = heads.size() * queries;
  const int64_t width = call.query.first.cols;
  const int64_t value_width = call.value.first.cols;
  Arena arena((rows + 1) * (padded_stride(width) + padded_stride(value_width) +
                            padded_stride(kLongKeyBlock) + 16));
  const Matrix query = arena.take(rows, width);
  const Matrix out = arena.take(rows, value_width);
  const Matrix tile = arena.take(rows, kLongKeyBlock);
  const Matrix statistics = arena.take(rows, 2);
  float* buffer = arena.take(kLongKeyBlock);
  const auto for_each_head = [&](const auto& body) {
    for (int64_t i = 0; i < heads.size(); ++i)
      body(Head(call, sequence, heads.begin + i), Range{0, queries}.shifted(i * queries));
  };

  for_each_head([&](const Head& head, Range own) {
    convert({head.by_query(call.query), query.row_range(own)});
  });
  std::fill_n(out.at(0), rows * out.row_stride, 0.F);
  for (int64_t row = 0; row < rows; ++row)
    std::ranges::copy(std::array{-kInfinity, 0.F}, statistics.at(row));

  const Head first(call, sequence, heads.begin);
  const Range seen = first.keys_seen_by({0, queries});
  for (int64_t begin = seen.begin; begin < seen.end; begin += kLongKeyBlock) {
    const Range keys{begin, std::min(begin + kLongKeyBlock, seen.end)};
    const Matrix scores = tile.col_range({0, keys.size()});
    gemm_on_this_thread(
        {query, first.by_key(call.key).row_range(keys).transposed(), scores, {}, call.scale});
    for_each_head([&](const Head& head, Range own) {
      for (int64_t row = own.begin; row < own.end; ++row) {
        finish_scores(head, row - own.begin, keys, scores.at(row), buffer);
        exponentiate(scores.at(row), keys.size(),
                     {statistics.at(row, 0), statistics.at(row, 1), out.at(row), value_width});
      }
    });
    gemm_on_this_thread({scores, first.by_key(call.value).row_range(keys), out, out});
  }

  for (int64_t row = 0; row < rows; ++row) {
    const float sum = *statistics.at(row, 1);
    for (int64_t i = 0; i < value_width; ++i)
      *out.at(row, i) = sum == 0 ? 0 : *out.at(row, i) / sum;
  }
  for_each_head([&](const Head& head, Range own) {
    convert({out.row_range(own), head.by_query(call.out)});
    convert({statistics.block(own, {0, 1}), head.by_query(call.maximum)});
    convert({statistics.block(own, {1, 2}), head.by_query(call.sum)});
  });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
