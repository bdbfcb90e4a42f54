// The small part of a large tensor that a call writes through its indices.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <span>

namespace softnpu::bridge {

class Excerpt {
 public:
  // For an operator that writes by index. There is none if the part is not much
  // smaller than the whole, or if the indices are wrong, which is the kernel's to say.
  static std::optional<Excerpt> of(std::span<const c10::IValue> arguments);

  // A copy, with each row once.
  at::Tensor read() const;
  void write(const at::Tensor& part) const;

  // Makes the call write to `part`, which is like read()'s result.
  void redirect(std::span<c10::IValue> arguments, const at::Tensor& part) const;

 private:
  using Indices = c10::List<std::optional<at::Tensor>>;

  static std::optional<Excerpt> along(at::Tensor whole, int64_t dim, const at::Tensor& index,
                                      size_t position);
  static std::optional<Excerpt> at_coordinates(const at::Tensor& whole, const Indices& indices);

  at::Tensor whole_;
  Indices rows_;
  size_t position_ = 0;     // of the indices among the arguments
  c10::IValue renumbered_;  // those indices, into the part
};

}  // namespace softnpu::bridge
