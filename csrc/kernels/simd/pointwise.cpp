#include "kernels/simd/functors.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

template <class F>
constexpr int64_t kArity =
    std::is_invocable_v<F, Vec> ? 1 : (std::is_invocable_v<F, Vec, Vec> ? 2 : 3);

// Every operand has dense rows of type T.
template <class F, class T>
SOFTNPU_OUT_OF_LINE SOFTNPU_FLATTEN void map_rows(const Pointwise& call) {
  const F function{{splat(call.constants[0]), splat(call.constants[1])}};
  for (int64_t row = 0; row < call.out.rows; ++row) {
    T* out = call.out.at<T>(row);
    std::array<const T*, kArity<F>> inputs;
    unroll<kArity<F>>([&](int64_t n) { inputs[n] = call.inputs[n].template at<T>(row); });
    const auto result = [&](int64_t i, auto lanes) {
      return call_with<kArity<F>>(function,
                                  [&](int64_t n) { return load_vec(inputs[n] + i, lanes); });
    };
    int64_t done = 0;
    if (call.streams && reinterpret_cast<uintptr_t>(out) % 64 == 0) {
      for (; done + kLanes <= call.out.cols; done += kLanes)
        stream_vec(out + done, result(done, AllLanes{}));
      finish_streaming();
    }
    for_each_vector(call.out.cols - done, [&](int64_t i, auto lanes) {
      store_vec(out + done + i, result(done + i, lanes), lanes);
    });
  }
}

using Loop = void (*)(const Pointwise&);

// Runs an fp32 loop block by block, with the operands that it cannot read copied through L1.
void map_staged(const Pointwise& call, int64_t arity, Loop loop) {
  constexpr int64_t kBlock = 1024;
  alignas(64) std::array<std::array<float, kBlock>, 4> buffers;
  const bool transposing =
      std::any_of(call.inputs.begin(), call.inputs.begin() + arity,
                  [](const Matrix& m) { return m.row_stride == 1 && m.col_stride > 1; });
  const int64_t width = std::min(call.out.cols, transposing ? kBlock / kLanes : kBlock);
  const int64_t height = kBlock / width;

  for (int64_t row = 0; row < call.out.rows; row += height) {
    for (int64_t col = 0; col < call.out.cols; col += width) {
      const Range rows{row, std::min(row + height, call.out.rows)};
      const Range cols{col, std::min(col + width, call.out.cols)};
      const auto stand_in = [&](const Matrix& operand, int64_t buffer) {
        if (operand.has_fp32_rows()) return operand.block(rows, cols);
        return fp32_matrix(buffers[buffer].data(), rows.size(), cols.size(), width);
      };
      Pointwise block{call.function, call.constants, stand_in(call.out, 3), {}};
      for (int64_t n = 0; n < arity; ++n) {
        const Matrix& input = call.inputs[n];
        block.inputs[n] = stand_in(input, n);
        // The first block is the largest, so a scalar is spread once.
        const bool spread = input.row_stride == 0 && input.col_stride == 0 && (row > 0 || col > 0);
        if (!input.has_fp32_rows() && !spread) convert({input.block(rows, cols), block.inputs[n]});
      }
      loop(block);
      if (!call.out.has_fp32_rows()) convert({block.out, call.out.block(rows, cols)});
    }
  }
}

template <class F>
void map(const Pointwise& call) {
  const auto matches_out = [&](const Matrix& m) {
    return m.dtype == call.out.dtype && m.has_dense_rows();
  };
  if (matches_out(call.out) &&
      std::all_of(call.inputs.begin(), call.inputs.begin() + kArity<F>, matches_out)) {
    with_type(call.out.dtype, [&]<class T>() { map_rows<F, T>(call); });
  } else {
    map_staged(call, kArity<F>, map_rows<F, float>);
  }
}

}  // namespace

void pointwise(const Pointwise& call) {
  if (call.out.rows == 0 || call.out.cols == 0) return;
  switch (call.function) {
#define SOFTNPU_CASE(Name) \
  case Function::Name: return map<Name>(call);
    SOFTNPU_POINTWISE_FUNCTIONS(SOFTNPU_CASE)
#undef SOFTNPU_CASE
  }
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
