#include "kernels/gated.h"

#include "kernels/simd/functors.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

constexpr size_t kLineBytes = 64;

// Part of one row.
struct Piece {
  int64_t row;
  Range cols;
  bool streams;  // the results should bypass the caches

  template <class T>
  T* in(const Matrix& matrix) const {
    return matrix ? matrix.at<T>(row, cols.begin) : nullptr;
  }
};

// Two vectors a step hide the latency of the activation. As nothing crosses lanes, bfloat16 can be
// split into its even and odd elements, which takes no shuffles.
using Pair = std::array<Vec, 2>;
using HalfWords = uint16_t __attribute__((vector_size(sizeof(Vec))));
constexpr uint32_t kHighHalf = 0xFFFF0000;

template <class T>
Pair load_pair(const T* from) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Words words = load_bits(from);
    return {std::bit_cast<Vec>(words << 16), std::bit_cast<Vec>(words & kHighHalf)};
  } else {
    return {load_vec(from), load_vec(from + kLanes)};
  }
}

// Rounds to nearest even. A NaN survives, because one made from bfloat16 has no low bits to carry.
Vec bfloat16_bits(const Pair& pair) {
  const auto even = std::bit_cast<Words>(pair[0]);
  const auto odd = std::bit_cast<Words>(pair[1]);
  const auto kept = std::bit_cast<HalfWords>((even >> 16) | (odd & kHighHalf));
  const auto dropped = std::bit_cast<HalfWords>((even & ~kHighHalf) | (odd << 16));
  return std::bit_cast<Vec>((dropped | (kept & 1)) > 0x8000 ? kept + 1 : kept);
}

template <class T>
void store_pair(T* to, const Pair& pair, bool streams) {
  const auto store = [&](auto* place, Vec value) {
    streams ? stream_vec(place, value) : store_vec(place, value);
  };
  if constexpr (std::is_same_v<T, BFloat16>) {
    store(reinterpret_cast<float*>(to), bfloat16_bits(pair));
  } else {
    store(to, pair[0]);
    store(to + kLanes, pair[1]);
  }
}

template <class T>
int64_t elements_before_line(const T* data) {
  return -reinterpret_cast<uintptr_t>(data) % kLineBytes / sizeof(T);
}

// The processor's own prefetcher falls behind on five streams that jump at every row.
template <class T>
void prefetch_pair(const T* data) {
  constexpr size_t kBytesAhead = 2048;
  for (size_t offset = 0; offset < 2 * kLanes * sizeof(T); offset += kLineBytes)
    __builtin_prefetch(reinterpret_cast<const char*>(data) + kBytesAhead + offset);
}

// `function` takes a vector of each input, and gives one for each output. The second is optional.
template <class T, size_t kInputs, class Function>
void map_piece(const Piece& piece, const std::array<const T*, kInputs> inputs,
               const std::array<T*, 2> outputs, const Function& function) {
  const int64_t count = piece.cols.size();
  const auto map_singly = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i += kLanes) {
      const int64_t lanes = std::min(end - i, kLanes);
      const Pair results =
          call_with<kInputs>(function, [&](int64_t n) { return load_vec(inputs[n] + i, lanes); });
      store_vec(outputs[0] + i, results[0], lanes);
      if (outputs[1] != nullptr) store_vec(outputs[1] + i, results[1], lanes);
    }
  };
  // Only whole lines can be streamed, so the pairs start where the first output has one.
  int64_t done = piece.streams ? std::min(elements_before_line(outputs[0]), count) : 0;
  map_singly(0, done);
  const std::array streams{piece.streams, piece.streams && outputs[1] != nullptr &&
                                              elements_before_line(outputs[1] + done) == 0};
  for (; done + 2 * kLanes <= count; done += 2 * kLanes) {
    unroll<kInputs>([&](int64_t n) { prefetch_pair(inputs[n] + done); });
    const auto results = [&](size_t half) {
      return call_with<kInputs>(function,
                                [&](int64_t n) { return load_pair(inputs[n] + done)[half]; });
    };
    const std::array halves{results(0), results(1)};
    unroll<2>([&](int64_t n) {
      if (n == 1 && outputs[n] == nullptr) return;
      if (!streams[n]) prefetch_pair(outputs[n] + done);
      store_pair(outputs[n] + done, {halves[0][n], halves[1][n]}, streams[n]);
    });
  }
  map_singly(done, count);
}

template <class F, class T>
SOFTNPU_FLATTEN void run_piece(const GatedUnit& call, const Piece& piece) {
  map_piece<T, 2>(piece, {piece.in<T>(call.gate), piece.in<T>(call.linear)},
                  {piece.in<T>(call.out), piece.in<T>(call.activated)}, [](Vec gate, Vec linear) {
                    const Vec value = F{}(gate);
                    return Pair{value * linear, value};
                  });
}

template <class F, class T>
SOFTNPU_FLATTEN void run_piece(const GatedUnitBackward& call, const Piece& piece) {
  map_piece<T, 3>(piece,
                  {piece.in<T>(call.gate), piece.in<T>(call.linear), piece.in<T>(call.grad_out)},
                  {piece.in<T>(call.grad_gate), piece.in<T>(call.grad_linear)},
                  [](Vec gate, Vec linear, Vec grad) {
                    const auto [value, slope] = F::tangent(gate);
                    return Pair{linear * slope * grad, value * grad};
                  });
}

template <class Call>
using Loop = void (*)(const Call&, const Piece&);

template <class Call>
Loop<Call> loop_for(const Call& call) {
  Loop<Call> loop = nullptr;
  with_type(call.gate.dtype, [&]<class T>() {
    switch (call.activation) {
      case Activation::silu: loop = run_piece<Silu, T>; break;
      case Activation::gelu: loop = run_piece<Gelu, T>; break;
      case Activation::tanh_gelu: loop = run_piece<TanhGelu, T>; break;
    }
  });
  return loop;
}

// Long rows are cut up, because a split along the first dimension makes just one.
template <class Call>
void run_pieces(const Call& call, int64_t operands) {
  // What can be expected to stay in a common L3 cache from one operator to the next.
  constexpr int64_t kCachedBytes = 16 << 20;
  constexpr int64_t kLongestPiece = 1 << 13;
  const Matrix& gate = call.gate;
  const Loop<Call> loop = loop_for(call);
  const int64_t cuts = ceil_div(gate.cols, kLongestPiece);
  const bool streams = gate.rows * gate.cols * size_of(gate.dtype) * operands >= kCachedBytes;
  parallel_for(gate.rows * cuts, ceil_div(kLongestPiece, gate.cols), [&](Range pieces) {
    for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
      const int64_t first = piece % cuts * kLongestPiece;
      loop(call, {piece / cuts, {first, std::min(first + kLongestPiece, gate.cols)}, streams});
    }
    if (streams) finish_streaming();
  });
}

}  // namespace

void gated_unit(const GatedUnit& call) { run_pieces(call, call.activated ? 4 : 3); }
void gated_unit_backward(const GatedUnitBackward& call) { run_pieces(call, 5); }

}  // namespace softnpu::kernels::SOFTNPU_ISA
