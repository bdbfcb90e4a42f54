// Pairs of int16 in 32-bit words, for the int8 product.
#pragma once

#include "kernels/arch/vector_types.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// In each word, the product of the low halves plus that of the high halves.
SOFTNPU_PORTABLE inline Words multiply_pairs(Words left, Words right) {
  const auto high = [](Words words) { return Indices(words) >> 16; };
  return Words(high(left) * high(right) + high(left << 16) * high(right << 16));
}

// Word i gets from[2 * i] and from[2 * i + 1].
SOFTNPU_PORTABLE inline Words load_pairs(const int8_t* from) {
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  using Fields = int16_t __attribute__((vector_size(4 * kLanes)));
  return Words(__builtin_convertvector(load_bits<Bytes>(from), Fields));
}

// Word i gets first[i] and second[i].
SOFTNPU_PORTABLE inline Words zip_pairs(const int8_t* first, const int8_t* second) {
  Words words{};
  for (int lane = 0; lane < kLanes; ++lane)
    words[lane] = static_cast<uint16_t>(first[lane]) | static_cast<uint32_t>(second[lane]) << 16;
  return words;
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
