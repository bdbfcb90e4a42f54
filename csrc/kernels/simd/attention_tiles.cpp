#include "kernels/simd/attention_tiles.h"

namespace softnpu::kernels::SOFTNPU_ISA {

void Head::finish_scores(const Matrix& tile, Range keys, Range queries,
                         const Matrix& buffer) const {
  if (bias_)
    convert({bias_.block(queries, keys).transposed(),
             buffer.block({0, keys.size()}, {0, queries.size()})});
  const Vec scale(call_.scale);
  const Vec lanes = Vec::arange(0.F, 1.F);
  const int64_t width = queries.size();
  for (int64_t row = 0; row < keys.size(); ++row) {
    float* scores = tile.at(row);
    const float* bias = bias_ ? buffer.at(row) : nullptr;
    const Range seeing =
        queries_seeing(Range{0, 1}.shifted(keys.begin + row)).shifted(-queries.begin);
    const bool hides_some = seeing.begin > 0 || seeing.end < width;
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec score = load_vec(scores + i) * scale;
      if (bias != nullptr) score = score + load_vec(bias + i);
      if (hides_some) {
        const Vec visible = (lanes >= Vec(static_cast<float>(seeing.begin - i))) &
                            (lanes < Vec(static_cast<float>(seeing.end - i)));
        score = select(visible, score, Vec(-kInfinity));
      }
      store_vec(scores + i, score);
    }
  }
}

int64_t attention_work(const Attention& call) {
  int64_t scores = 0;
  for (const Sequence& sequence : call.sequences)
    scores += std::max(sequence.queries.size(), kFewQueries) * sequence.keys.size();
  return scores * call.heads * call.query.first.cols;
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
