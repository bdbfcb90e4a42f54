// Checks of a fused operator's arguments. All but those that read integers work on fake tensors.
// An undefined tensor, which is an absent optional argument, passes.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace softnpu::ops {

void expect_dtype(std::string_view name, const at::Tensor& tensor,
                  at::ArrayRef<at::ScalarType> allowed);
// Float, Half or BFloat16.
void expect_floating(std::string_view name, const at::Tensor& tensor);
// Int or Long.
void expect_index_dtype(std::string_view name, const at::Tensor& tensor);

void expect_dims(std::string_view name, const at::Tensor& tensor, int64_t least, int64_t most);
inline void expect_dims(std::string_view name, const at::Tensor& tensor, int64_t dims) {
  expect_dims(name, tensor, dims, dims);
}
void expect_shape(std::string_view name, const at::Tensor& tensor, c10::SymIntArrayRef shape);
// The same shape and dtype.
void expect_alike(std::string_view name, const at::Tensor& tensor, const at::Tensor& model);
// No two elements share memory.
void expect_writable(std::string_view name, const at::Tensor& tensor);

// Both ends are allowed. Returns the value.
int64_t expect_between(std::string_view name, int64_t value, int64_t least, int64_t most);
// Returns the position of `value`.
size_t expect_one_of(std::string_view name, std::string_view value,
                     std::initializer_list<std::string_view> choices);

// The elements of an Int or Long tensor in row-major order, each in [least, most]. A copy, so what
// was checked is what gets used.
std::vector<int64_t> read_integers(std::string_view name, const at::Tensor& tensor, int64_t least,
                                   int64_t most);

}  // namespace softnpu::ops
