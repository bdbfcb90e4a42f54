#include "kernels/gated.h"

#include "kernels/simd/functors.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// Part of one row.
struct Piece {
  int64_t row;
  Range cols;
  bool streams;

  template <class T>
  T* in(const Matrix& matrix) const {
    return matrix ? matrix.at<T>(row, cols.begin) : nullptr;
  }
};

// Where a piece's results go: past the caches, if they are too many to stay there.
template <class T>
class Target {
 public:
  Target(const Piece& piece, const Matrix& matrix)
      : data_(piece.in<T>(matrix)),
        streams_(piece.streams && reinterpret_cast<uintptr_t>(data_) % 64 == 0) {}

  explicit operator bool() const { return data_ != nullptr; }

  void store(int64_t i, Vec value, AllLanes /*lanes*/) const {
    streams_ ? stream_vec(data_ + i, value) : store_vec(data_ + i, value);
  }
  void store(int64_t i, Vec value, int64_t lanes) const { store_vec(data_ + i, value, lanes); }

 private:
  T* data_;
  bool streams_;
};

template <class F, class T>
SOFTNPU_FLATTEN void run_piece(const GatedUnit& call, const Piece& piece) {
  const T* gate = piece.in<T>(call.gate);
  const T* linear = piece.in<T>(call.linear);
  const Target<T> out(piece, call.out);
  const Target<T> activated(piece, call.activated);
  for_each_vector(piece.cols.size(), [&](int64_t i, auto lanes) {
    const Vec value = F{}(load_vec(gate + i, lanes));
    out.store(i, value * load_vec(linear + i, lanes), lanes);
    if (activated) activated.store(i, value, lanes);
  });
}

template <class F, class T>
SOFTNPU_FLATTEN void run_piece(const GatedUnitBackward& call, const Piece& piece) {
  const T* gate = piece.in<T>(call.gate);
  const T* linear = piece.in<T>(call.linear);
  const T* grad_out = piece.in<T>(call.grad_out);
  const Target<T> grad_gate(piece, call.grad_gate);
  const Target<T> grad_linear(piece, call.grad_linear);
  for_each_vector(piece.cols.size(), [&](int64_t i, auto lanes) {
    const auto [value, slope] = F::tangent(load_vec(gate + i, lanes));
    const Vec grad = load_vec(grad_out + i, lanes);
    grad_gate.store(i, load_vec(linear + i, lanes) * slope * grad, lanes);
    grad_linear.store(i, value * grad, lanes);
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
void run_pieces(const Call& call) {
  constexpr int64_t kLongestPiece = 1 << 13;
  const Matrix& gate = call.gate;
  const Loop<Call> loop = loop_for(call);
  const int64_t cuts = ceil_div(gate.cols, kLongestPiece);
  const bool streams = gate.rows * gate.cols * size_of(gate.dtype) >= kStreamedBytes;
  parallel_for(gate.rows * cuts, ceil_div(kLongestPiece, gate.cols), [&](Range pieces) {
    for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
      const int64_t first = piece % cuts * kLongestPiece;
      loop(call, {piece / cuts, {first, std::min(first + kLongestPiece, gate.cols)}, streams});
    }
    if (streams) finish_streaming();
  });
}

}  // namespace

void gated_unit(const GatedUnit& call) { run_pieces(call); }
void gated_unit_backward(const GatedUnitBackward& call) { run_pieces(call); }

}  // namespace softnpu::kernels::SOFTNPU_ISA
