#include "ops/npu/attention/layout.h"

#include <ATen/ops/empty.h>

namespace softnpu::ops {
namespace {

using at::Tensor;

int64_t dim_of(char letter) {
  if (letter == 'H') return 1;
  return static_cast<int64_t>(std::string_view("BNSD").find(letter == 'T' ? 'S' : letter));
}

}  // namespace

at::DimVector Layout::order() const {
  at::DimVector order;
  if (!has('B')) order.push_back(0);
  for (const char letter : letters_) order.push_back(dim_of(letter));
  if (has('H')) order.push_back(3);
  return order;
}

at::SymDimVector Layout::shape_for(c10::SymIntArrayRef view) const {
  at::SymDimVector shape;
  for (const char letter : letters_)
    shape.push_back(letter == 'H' ? view[1] * view[3] : view[dim_of(letter)]);
  return shape;
}

Tensor Layout::view(std::string_view name, const Tensor& tensor, const c10::SymInt& heads) const {
  if (!tensor.defined()) return tensor;
  TORCH_CHECK(tensor.dim() == std::ssize(letters_), name, " must have ", letters_.size(),
              " dimensions in layout ", letters_, ", but has shape ", tensor.sym_sizes());
  Tensor split = has('B') ? tensor : tensor.unsqueeze(0);
  if (has('H')) {
    TORCH_CHECK(heads > 0 && tensor.sym_size(-1) % heads == 0, name, ", of shape ",
                tensor.sym_sizes(), ", cannot be split into ", heads, " heads");
    split = split.unflatten_symint(-1, {heads, tensor.sym_size(-1) / heads});
  }
  at::DimVector inverse(4);
  for (int64_t position = 0; const int64_t dim : order()) inverse[dim] = position++;
  split = split.permute(inverse);
  TORCH_CHECK(heads == -1 || split.sym_size(1) == heads, name, " must have ", heads,
              " heads, but has shape ", tensor.sym_sizes(), " in layout ", letters_);
  return split;
}

Tensor Layout::arrange(const Tensor& heads) const {
  return heads.permute(order()).contiguous().view_symint(shape_for(heads.sym_sizes()));
}

Tensor Layout::empty(const Tensor& model, const c10::SymInt& width, at::ScalarType dtype) const {
  return at::empty_symint(
      shape_for({model.sym_size(0), model.sym_size(1), model.sym_size(2), width}),
      model.options().dtype(dtype));
}

}  // namespace softnpu::ops
