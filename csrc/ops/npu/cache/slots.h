// Copies between chosen parts of two tensors, in time that does not depend on the tensors' sizes.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include <span>

namespace softnpu::ops {

// A tensor as an array of equal parts, numbered in row-major order of its first `dims` dimensions.
// A cache [blocks, block_size, heads, width] has a slot for each token if `dims` is 2.
struct Slots {
  at::Tensor tensor;
  int64_t dims = 1;

  int64_t count() const { return c10::multiply_integers(tensor.sizes().slice(0, dims)); }
  at::IntArrayRef slot_shape() const { return tensor.sizes().slice(dims); }
  int64_t slot_size() const { return c10::multiply_integers(slot_shape()); }
};

// Marks padding, for which nothing is copied.
constexpr int64_t kNoSlot = -1;

// Both need one dtype and slot shape on the two sides, and take any strides.
// to[chosen[i]] = from[i]. Where a slot is chosen twice, the later write stays.
void scatter_slots(const Slots& to, std::span<const int64_t> chosen, const Slots& from);
// to[i] = from[chosen[i]].
void gather_slots(const Slots& to, const Slots& from, std::span<const int64_t> chosen);

// For a cache [blocks, block_size, heads, width] in an NZ mode, where a block's elements are in the
// order [heads, width / tile, block_size, tile]. The tokens are [batch, length, heads, width].
void expect_whole_tiles(std::string_view name, const at::Tensor& cache);
void scatter_tiles(const at::Tensor& cache, std::span<const int64_t> chosen,
                   const at::Tensor& tokens);

}  // namespace softnpu::ops
