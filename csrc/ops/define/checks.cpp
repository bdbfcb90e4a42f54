#include "ops/define/checks.h"

#include <ATen/MemoryOverlap.h>

namespace softnpu::ops {

using at::Tensor;

void expect_dtype(std::string_view name, const Tensor& tensor,
                  at::ArrayRef<at::ScalarType> allowed) {
  TORCH_CHECK(!tensor.defined() || std::ranges::count(allowed, tensor.scalar_type()) > 0, name,
              " must have dtype ", c10::Join(" or ", allowed), ", but has ", tensor.scalar_type());
}

void expect_floating(std::string_view name, const Tensor& tensor) {
  expect_dtype(name, tensor, {at::kFloat, at::kHalf, at::kBFloat16});
}

void expect_index_dtype(std::string_view name, const Tensor& tensor) {
  expect_dtype(name, tensor, {at::kInt, at::kLong});
}

void expect_dims(std::string_view name, const Tensor& tensor, int64_t least, int64_t most) {
  TORCH_CHECK(!tensor.defined() || (tensor.dim() >= least && tensor.dim() <= most), name,
              " must have ", least, least == most ? "" : c10::str(" to ", most),
              " dimensions, but has shape ", tensor.sym_sizes());
}

void expect_shape(std::string_view name, const Tensor& tensor, c10::SymIntArrayRef shape) {
  TORCH_CHECK(!tensor.defined() || tensor.sym_sizes() == shape, name, " must have shape ", shape,
              ", but has ", tensor.sym_sizes());
}

void expect_alike(std::string_view name, const Tensor& tensor, const Tensor& model) {
  expect_dtype(name, tensor, model.scalar_type());
  expect_shape(name, tensor, model.sym_sizes());
}

void expect_writable(std::string_view name, const Tensor& tensor) {
  TORCH_CHECK(!tensor.defined() || tensor.is_meta() ||
                  at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
              name, " is written to, so its elements must not share memory");
}

int64_t expect_between(std::string_view name, int64_t value, int64_t least, int64_t most) {
  TORCH_CHECK(value >= least && value <= most, name, " must be between ", least, " and ", most,
              ", but got ", value);
  return value;
}

size_t expect_one_of(std::string_view name, std::string_view value,
                     std::initializer_list<std::string_view> choices) {
  const auto* found = std::ranges::find(choices, value);
  TORCH_CHECK(found != choices.end(), name, " must be one of '", c10::Join("', '", choices),
              "', but got '", value, "'");
  return found - choices.begin();
}

std::vector<int64_t> read_integers(std::string_view name, const Tensor& tensor, int64_t least,
                                   int64_t most) {
  if (!tensor.defined()) return {};
  expect_index_dtype(name, tensor);
  const Tensor dense = tensor.contiguous();
  std::vector<int64_t> values(dense.numel());
  if (dense.scalar_type() == at::kInt) {
    std::copy_n(dense.const_data_ptr<int32_t>(), values.size(), values.begin());
  } else {
    std::copy_n(dense.const_data_ptr<int64_t>(), values.size(), values.begin());
  }
  for (const int64_t value : values) expect_between(name, value, least, most);
  return values;
}

}  // namespace softnpu::ops
