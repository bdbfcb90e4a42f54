// Attention as in decoding, where reading the keys and values is the whole cost. The queries of the
// heads that share keys form one small matrix. Keys are read where they lie, a short run at a time,
// while the next run is fetched in memory order.
#include <cmath>
#include <cstring>

#include "kernels/simd/attention_tiles.h"
#include "kernels/simd/prefetcher.h"
#include "kernels/simd/row_sums.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// With 8 key heads of width 128, this run and the next take 256 KiB of L2 in half precision.
constexpr int64_t kRunKeys = 32;
// Queries that share each load of a key or value.
constexpr int64_t kMostRows = 4;

// Fetches as many bytes as kVectors loads of T read.
template <int64_t kVectors, class T>
SOFTNPU_INLINE inline void keep_pace(Prefetcher& ahead) {
  unroll<ceil_div(kVectors * kLanes * sizeof(T), 64)>(
      [&](int64_t /*line*/) { ahead.fetch_line(); });
}

// scores = query * key^T for kRows queries. Rows of `scores` are padded to whole vectors.
template <int64_t kRows, class T>
SOFTNPU_OUT_OF_LINE SOFTNPU_FLATTEN void score(const Matrix query, const Matrix key,
                                               const Matrix scores, Prefetcher& next) {
  constexpr int64_t kKeys = kLanes / kRows;
  Prefetcher ahead = next;
  for (int64_t first = 0; first < key.rows; first += kKeys) {
    std::array<const T*, kKeys> keys;
    unroll<kKeys>([&](int64_t k) { keys[k] = key.at<T>(std::min(first + k, key.rows - 1)); });
    std::array<Vec, kLanes> sums;
    sums.fill(Vec{});
    for_each_vector(key.cols, [&](int64_t i, auto lanes) {
      keep_pace<kKeys, T>(ahead);
      unroll<kKeys>([&](int64_t k) {
        const Vec right = load_vec(keys[k] + i, lanes);
        unroll<kRows>([&](int64_t r) {
          sums[r * kKeys + k] = fmadd(load_vec(query.at(r) + i, lanes), right, sums[r * kKeys + k]);
        });
      });
    });
    std::array<float, kLanes> totals;
    store_vec(totals.data(), sum_each(sums));
    unroll<kRows>(
        [&](int64_t r) { std::memcpy(scores.at(r) + first, &totals[r * kKeys], 4 * kKeys); });
  }
  next = ahead;
}

// out += weights * value for kRows queries.
template <int64_t kRows, class T>
SOFTNPU_OUT_OF_LINE SOFTNPU_FLATTEN void weigh(const Matrix weights, const Matrix value,
                                               const Matrix out, Prefetcher& next) {
  Prefetcher ahead = next;
  const auto add_columns = [&]<int64_t kVectors>(int64_t col, auto lanes) {
    std::array<Vec, kRows * kVectors> sums;
    sums.fill(Vec{});
    for (int64_t k = 0; k < value.rows; ++k) {
      keep_pace<kVectors, T>(ahead);
      unroll<kVectors>([&](int64_t v) {
        const Vec right = load_vec(value.at<T>(k) + col + v * kLanes, lanes);
        unroll<kRows>([&](int64_t r) {
          sums[r * kVectors + v] = fmadd(splat(weights.at(r)[k]), right, sums[r * kVectors + v]);
        });
      });
    }
    unroll<kRows * kVectors>([&](int64_t i) {
      float* total = out.at(i / kVectors) + col + i % kVectors * kLanes;
      store_vec(total, load_vec(total) + sums[i]);
    });
  };
  int64_t col = 0;
  for (; col + kTileCols <= value.cols; col += kTileCols)
    add_columns.template operator()<kTileVectors>(col, AllLanes{});
  for_each_vector(value.cols - col, [&](int64_t i, auto lanes) {
    add_columns.template operator()<1>(col + i, lanes);
  });
  next = ahead;
}

// Calls body<rows, T>(part) for parts of `count` rows, which is 1, 2 or a multiple of kMostRows.
template <class Body>
void for_each_part(int64_t count, Dtype dtype, const Body& body) {
  with_type(dtype, [&]<class T>() {
    if (count == 1) return body.template operator()<1, T>(Range{0, 1});
    if (count == 2) return body.template operator()<2, T>(Range{0, 2});
    for (int64_t row = 0; row < count; row += kMostRows)
      body.template operator()<kMostRows, T>(Range{row, row + kMostRows});
  });
}

// The keys or the values of one run, for each group.
struct Operand {
  Heads groups;
  Prefetcher next_run;

  Matrix dense(int64_t group, const Matrix& buffer) const {
    const Matrix rows = groups.at(0, group);
    if (rows.has_dense_rows()) return rows;
    convert({rows, buffer.row_range({0, rows.rows})});
    return buffer.row_range({0, rows.rows});
  }
};

struct Run {
  Range keys;
  Operand key;
  Operand value;
  std::array<Range, kFewQueries> seen;  // by each query, from the run's first key
};

class FewQueries {
 public:
  FewQueries(const Attention& call, int64_t sequence, Range heads)
      : call_(call),
        sequence_(sequence),
        heads_(heads),
        queries_(call.sequences[sequence].queries.size()) {}

  void attend() {
    std::fill_n(query_.at(0), query_.rows * query_.row_stride, 0.F);
    std::fill_n(out_.at(0), out_.rows * out_.row_stride, 0.F);
    for_each_head([&](const Head& head, Range rows) {
      convert({head.by_query(call_.query), query_.row_range(rows)});
      std::fill_n(maximum_ + rows.begin, queries_, head.first_maximum());
      for (int64_t row = rows.begin; row < rows.end; ++row)
        store_vec(sums_.at(row), splat(head.first_sum() / kLanes));
    });

    const Head first(call_, sequence_, heads_.begin);
    const Range seen = first.keys_seen_by({0, queries_});
    const auto run_from = [&](int64_t key) {
      return first.first_run({key, std::min(key + kRunKeys, seen.end)});
    };
    for (Range keys = run_from(seen.begin); keys.size() > 0; keys = run_from(keys.end)) {
      const Range next = keys.end < seen.end ? run_from(keys.end) : keys;
      const auto operand = [&](const Heads& heads) {
        Matrix ahead = first.by_key(heads, next);
        ahead.cols *= groups_;
        return Operand{{first.by_key(heads, keys), 0, heads.head_stride},
                       Prefetcher(ahead, ceil_div(group_rows_, kMostRows))};
      };
      Run run{keys, operand(call_.key), operand(call_.value)};
      for (int64_t query = 0; query < queries_; ++query)
        run.seen[query] =
            overlap(first.keys_seen_by({query, query + 1}), keys).shifted(-keys.begin);
      for (int64_t group = 0; group < groups_; ++group) add_run(group, run);
    }
    for_each_head([&](const Head& head, Range rows) { write(head, rows); });
  }

 private:
  template <class Body>
  void for_each_head(const Body& body) const {
    for (int64_t i = 0; i < heads_.size(); ++i) {
      const int64_t row = i / group_size_ * group_rows_ + i % group_size_ * queries_;
      body(Head(call_, sequence_, heads_.begin + i), Range{row, row + queries_});
    }
  }

  void add_run(int64_t group, Run& run) {
    const int64_t first_row = group * group_rows_;
    const Matrix key = run.key.dense(group, key_buffer_);
    for_each_part(group_rows_, key.dtype, [&]<int64_t kRows, class T>(Range rows) {
      score<kRows, T>(query_.row_range(rows.shifted(first_row)), key, scores_.row_range(rows),
                      run.key.next_run);
    });
    for (int64_t query = 0; query < queries_; ++query) {
      for (int64_t i = 0; i < group_size_; ++i) {
        if (call_.bias.values) {
          Head(call_, sequence_, heads_.begin + group * group_size_ + i)
              .read_bias({query, query + 1}, run.keys, fp32_matrix(bias_, 1, key.rows, 0));
        }
        exponentiate(scores_.at(i * queries_ + query), run.seen[query],
                     first_row + i * queries_ + query);
      }
    }
    const Matrix value = run.value.dense(group, value_buffer_);
    for_each_part(group_rows_, value.dtype, [&]<int64_t kRows, class T>(Range rows) {
      weigh<kRows, T>(scores_.row_range(rows), value, out_.row_range(rows.shifted(first_row)),
                      run.value.next_run);
    });
  }

  // Turns one query's products into weights, and shrinks what has been summed if the maximum grew.
  SOFTNPU_FLATTEN void exponentiate(float* products, Range seen, int64_t row) const {
    std::array<Vec, kRunKeys / kLanes> scores;
    Vec largest = splat(maximum_[row]);
    unroll<kRunKeys / kLanes>([&](int64_t v) {
      const Vec key = to_floats(lane_numbers()) + static_cast<float>(v * kLanes);
      Vec score = load_vec(products + v * kLanes) * call_.scale;
      if (call_.bias.values) score = score + load_vec(bias_ + v * kLanes);
      scores[v] = (key >= splat(seen.begin)) & (key < splat(seen.end)) ? score : splat(-kInfinity);
      largest = clamp_min(largest, scores[v]);
    });
    Vec sum = load_vec(sums_.at(row));
    // Seldom true after the first runs, which spares the reduction across lanes.
    if (any_nonzero(largest - maximum_[row])) {
      const float maximum = max_lane(largest);
      const float shrink = maximum == -kInfinity ? 1 : std::exp(maximum_[row] - maximum);
      maximum_[row] = maximum;
      sum = sum * shrink;
      float* out = out_.at(row);
      for (int64_t i = 0; i < out_.cols; i += kLanes)
        store_vec(out + i, load_vec(out + i) * shrink);
    }
    const Vec offset = exp_offset(splat(maximum_[row]));
    unroll<kRunKeys / kLanes>([&](int64_t v) {
      const Vec weight = exp(scores[v] - offset);
      store_vec(products + v * kLanes, weight);
      sum = sum + weight;
    });
    store_vec(sums_.at(row), sum);
  }

  void write(const Head& head, Range rows) const {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float sum = *sums_.at(row) = sum_lanes(load_vec(sums_.at(row)));
      const float factor = sum == 0 ? 0 : 1 / sum;
      for (float& value : std::span(out_.at(row), out_.cols)) value *= factor;
    }
    convert({out_.row_range(rows), head.by_query(call_.out)});
    convert({fp32_matrix(maximum_ + rows.begin, queries_, 1, 1), head.by_query(call_.maximum)});
    convert({sums_.block(rows, {0, 1}), head.by_query(call_.sum)});
  }

  const Attention& call_;
  int64_t sequence_;
  Range heads_;
  int64_t queries_;
  int64_t group_size_ = call_.heads / call_.key_heads;
  int64_t groups_ = heads_.size() / group_size_;
  // A group's queries, by head, and then rows of zeros to fill its last part.
  int64_t group_rows_ = round_up(group_size_ * queries_, group_size_* queries_ > 2 ? kMostRows : 1);
  int64_t rows_ = groups_ * group_rows_;
  int64_t width_ = call_.query.first.cols;
  int64_t value_width_ = call_.value.first.cols;
  Arena arena_{(rows_ + kRunKeys) *
               (padded_stride(width_) + padded_stride(value_width_) + 2 * kRunKeys)};
  Matrix query_ = arena_.take(rows_, width_);
  Matrix out_ = arena_.take(rows_, value_width_);
  float* maximum_ = arena_.take(rows_);
  Matrix sums_ = arena_.take(rows_, kLanes);  // still to be added across the lanes
  Matrix scores_ = arena_.take(group_rows_, kRunKeys);
  float* bias_ = arena_.take(kRunKeys);
  Matrix key_buffer_ = arena_.take(kRunKeys, width_);
  Matrix value_buffer_ = arena_.take(kRunKeys, value_width_);
};

}  // namespace

void attend_with_few_queries(const Attention& call, int64_t sequence, Range heads) {
  FewQueries(call, sequence, heads).attend();
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
