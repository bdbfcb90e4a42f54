// Operations that move lanes about, or that join several in one result.
#include "triton/machine.h"
#include "triton/numbers.h"

namespace softnpu::triton {
namespace {

// numbers: the first lane. Integers count up from it.
void constant(const Instruction& it, Machine& machine) {
  Lane* out = machine.at(it.result);
  for (int64_t i = 0, size = it.result.size; i < size; ++i) out[i] = it.numbers[0] + i;
  narrow(out, it.result.size, it.type);
}

void copy_axes(Lane* to, const Lane* from, std::span<const int64_t> axes) {
  const int64_t size = axes[0];
  const int64_t to_stride = axes[1];
  const int64_t from_stride = axes[2];
  if (axes.size() == 3) {
    for (int64_t i = 0; i < size; ++i) to[i * to_stride] = from[i * from_stride];
    return;
  }
  for (int64_t i = 0; i < size; ++i)
    copy_axes(to + i * to_stride, from + i * from_stride, axes.subspan(3));
}

// numbers: the result's and the operand's first lane, then each axis's size and their two strides.
void copy(const Instruction& it, Machine& machine) {
  copy_axes(machine.at(it.result) + it.numbers[0], machine.at(it.operands[0]) + it.numbers[1],
            std::span(it.numbers).subspan(2));
}

// numbers: the source as [outer, length, inner], and the indices' length. An index outside the
// block, for which Triton promises nothing, gives zero.
void gather(const Instruction& it, Machine& machine) {
  const int64_t length = it.numbers[1];
  const int64_t inner = it.numbers[2];
  const Block source = machine.operand(it, 0);
  const Block indices = machine.operand(it, 1);
  Lane* out = machine.at(it.result);
  for (int64_t outer = 0, i = 0; outer < it.numbers[0]; ++outer) {
    for (int64_t row = 0; row < it.numbers[3]; ++row) {
      for (int64_t column = 0; column < inner; ++column, ++i) {
        const bool is_inside = indices[i] >= 0 && indices[i] < length;
        out[i] = is_inside ? source[(outer * length + indices[i]) * inner + column] : 0;
      }
    }
  }
}

// Adds [batch, rows, depth] @ [batch, depth, columns] to the result. numbers: those four sizes.
template <class Number>
void add_product(const Instruction& it, Machine& machine) {
  const int64_t rows = it.numbers[1];
  const int64_t depth = it.numbers[2];
  const int64_t columns = it.numbers[3];
  for (int64_t row = 0; row < it.numbers[0] * rows; ++row) {
    const Lane* left = machine.at(it.operands[0]) + row * depth;
    const Lane* right = machine.at(it.operands[1]) + row / rows * depth * columns;
    Lane* __restrict sums = machine.at(it.result) + row * columns;
    for (int64_t k = 0; k < depth; ++k, right += columns) {
      const auto factor = std::bit_cast<Number>(left[k]);
#pragma omp simd
      for (int64_t column = 0; column < columns; ++column) {
        sums[column] = std::bit_cast<Lane>(std::bit_cast<Number>(sums[column]) +
                                           factor * std::bit_cast<Number>(right[column]));
      }
    }
  }
}

void dot(const Instruction& it, Machine& machine) {
  (it.type.format == Format::integer ? add_product<uint64_t> : add_product<double>)(it, machine);
  narrow(machine.at(it.result), it.result.size, it.type);
}

// The result's rows, in place, with NaN as the largest. numbers: their length.
void sort(const Instruction& it, Machine& machine) {
  const auto precedes = [is_integer = it.type.format == Format::integer](Lane x, Lane y) {
    if (is_integer) return x < y;
    return real(x) < real(y) || (std::isnan(real(y)) && !std::isnan(real(x)));
  };
  Lane* out = machine.at(it.result);
  for (int64_t start = 0; start < it.result.size; start += it.numbers[0])
    std::sort(out + start, out + start + it.numbers[0], precedes);
}

// operands: values and a mask. numbers: their count.
void histogram(const Instruction& it, Machine& machine) {
  Lane* counts = machine.at(it.result);
  std::fill_n(counts, it.result.size, 0);
  for (int64_t i = 0; i < it.numbers[0]; ++i) {
    const Lane value = machine.operand(it, 0)[i];
    if (machine.operand(it, 1)[i] != 0 && value >= 0 && value < it.result.size) ++counts[value];
  }
}

}  // namespace

Operations block_operations() {
  return {{"constant", constant}, {"copy", copy}, {"gather", gather},
          {"dot", dot},           {"sort", sort}, {"histogram", histogram}};
}

}  // namespace softnpu::triton
