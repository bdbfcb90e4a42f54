// Ascend names the order of an attention tensor's dimensions by letters: Batch, Sequence, Number of
// heads and their Depth. H is N and D merged, and T is the tokens of all sequences, packed.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace softnpu::ops {

class Layout {
 public:
  explicit Layout(std::string_view letters) : letters_(letters) {}

  bool is_packed() const { return has('T'); }
  bool has(char letter) const { return letters_.find(letter) != std::string_view::npos; }

  // As a view [batch, heads, rows, width], with a batch of 1 if there is no B. `heads` may be -1
  // unless the layout has H. Undefined stays undefined.
  at::Tensor view(std::string_view name, const at::Tensor& tensor, const c10::SymInt& heads) const;

  // The reverse, as a contiguous tensor.
  at::Tensor arrange(const at::Tensor& heads) const;

  // A new tensor whose view has the shape of `model`, but `width` columns.
  at::Tensor empty(const at::Tensor& model, const c10::SymInt& width, at::ScalarType dtype) const;

 private:
  at::SymDimVector shape_for(c10::SymIntArrayRef view) const;
  // The view's dimensions in the layout's order.
  at::DimVector order() const;

  std::string_view letters_;
};

}  // namespace softnpu::ops
