// Operators for which accelerators take a dtype that the CPU's kernel lacks, and widening alone
// would not give their result.
#include <ATen/ops/abs_ops.h>
#include <ATen/ops/histc_ops.h>
#include <ATen/ops/nansum_ops.h>
#include <torch/library.h>

#include "bridge/run_on_host.h"
#include "ops/shared/tensors.h"

namespace softnpu::ops::THIS_FILE {
namespace {

using at::Tensor;
using bridge::run_on_host;

Tensor& into(Tensor& out, const Tensor& result, const char* op) {
  TORCH_CHECK(out.scalar_type() == result.scalar_type(), op, ": expected out to have dtype ",
              result.scalar_type(), ", but got ", out.scalar_type());
  check_same_device(op, result.device(), out);
  return copy_into(out, result);
}

// The counts have the input's dtype.
Tensor histc(const Tensor& self, int64_t bins, const at::Scalar& min, const at::Scalar& max) {
  const bool is_integer = at::isIntegralType(self.scalar_type(), /*includeBool=*/false);
  const Tensor counts = run_on_host<at::_ops::histc>(
      is_integer ? self.to(at::kDouble) : widened(self), bins, min, max);
  return (is_integer ? counts.to(at::kLong) : counts).to(self.scalar_type());
}

Tensor& histc_out(const Tensor& self, int64_t bins, const at::Scalar& min, const at::Scalar& max,
                  Tensor& out) {
  return into(out, THIS_FILE::histc(self, bins, min, max), "histc");
}

Tensor& abs_out(const Tensor& self, Tensor& out) {
  return self.scalar_type() == at::kBool ? into(out, self, "abs")
                                         : run_on_host<at::_ops::abs_out>(self, out);
}

Tensor trace(const Tensor& self) {
  TORCH_CHECK(self.dim() == 2, "trace: expected a matrix, but got tensor with dim ", self.dim());
  return self.diagonal().sum();
}

Tensor nansum(const Tensor& self, at::OptionalIntArrayRef dim, bool keepdim,
              std::optional<at::ScalarType> dtype) {
  if (!self.is_complex()) return run_on_host<at::_ops::nansum>(self, dim, keepdim, dtype);
  return self.masked_fill(self.isnan(), 0).sum(dim, keepdim, dtype);
}

Tensor& nansum_out(const Tensor& self, at::OptionalIntArrayRef dim, bool keepdim,
                   std::optional<at::ScalarType> dtype, Tensor& out) {
  if (!self.is_complex()) return run_on_host<at::_ops::nansum_out>(self, dim, keepdim, dtype, out);
  return into(out, THIS_FILE::nansum(self, dim, keepdim, dtype.value_or(out.scalar_type())),
              "nansum");
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("histc", histc);
  m.impl("histc.out", histc_out);
  m.impl("abs.out", abs_out);
  m.impl("trace", trace);
  m.impl("nansum", nansum);
  m.impl("nansum.out", nansum_out);
}

}  // namespace softnpu::ops::THIS_FILE
