// Operators on storage formats.
#include "runtime/format.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "core/effects.h"
#include "runtime/device.h"

namespace softnpu::ops::THIS_FILE {
namespace {

using runtime::Format;
using runtime::format_info;
using OptionalInt = std::optional<int64_t>;

Format format_of(const char* op, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_privateuseone(), op, ": expected an npu tensor, but got one on ",
              tensor.device());
  return runtime::format_of(*tensor.unsafeGetTensorImpl());
}

int64_t get_npu_format(const at::Tensor& self) {
  return static_cast<int64_t>(format_of("get_npu_format", self));
}

// These two tell the chip how wide a packed element is, which a label does not depend on.
void check_no_element_types(OptionalInt customize_dtype, OptionalInt input_dtype) {
  TORCH_CHECK_NOT_IMPLEMENTED(!customize_dtype && !input_dtype,
                              "npu_format_cast: customize_dtype and input_dtype are not supported");
}

at::Tensor& format_cast_(at::Tensor& self, int64_t number, OptionalInt customize_dtype,
                         OptionalInt input_dtype) {
  check_no_element_types(customize_dtype, input_dtype);
  const runtime::FormatInfo& current = format_info(format_of("npu_format_cast", self));
  const runtime::FormatInfo& wanted = format_info(number);
  if (wanted.format != current.format) {
    const bool relabels = !current.internal && !wanted.internal;
    runtime::set_format(
        *self.unsafeGetTensorImpl(),
        relabels ? wanted.format : runtime::granted_format(wanted.format, self.dim()));
  }
  return self;
}

at::Tensor format_cast(const at::Tensor& self, int64_t number, OptionalInt customize_dtype,
                       OptionalInt input_dtype) {
  const runtime::FormatInfo& current = format_info(format_of("npu_format_cast", self));
  const runtime::FormatInfo& wanted = format_info(number);
  if (wanted.format == current.format || (!current.internal && !wanted.internal)) {
    at::Tensor same = self;
    return format_cast_(same, number, customize_dtype, input_dtype);
  }
  check_no_element_types(customize_dtype, input_dtype);
  // The chip moves the data, so the result is a new tensor.
  at::Tensor copy = self.clone(at::MemoryFormat::Contiguous);
  runtime::set_format(*copy.unsafeGetTensorImpl(),
                      runtime::granted_format(wanted.format, self.dim()));
  return copy;
}

at::Tensor format_cast_like(const at::Tensor& self, const at::Tensor& model,
                            OptionalInt customize_dtype, OptionalInt input_dtype) {
  return format_cast(self, get_npu_format(model), customize_dtype, input_dtype);
}

at::Tensor& copy_keeping_format(at::Tensor& self, const at::Tensor& source,
                                OptionalInt customize_dtype, OptionalInt input_dtype) {
  check_no_element_types(customize_dtype, input_dtype);
  format_of("npu_format_cast_", self);
  format_of("npu_format_cast_", source);
  return self.copy_(source);
}

at::Tensor empty_with_format(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                             std::optional<at::Layout> layout, std::optional<at::Device> device,
                             std::optional<bool> pin_memory, int64_t number) {
  const c10::Device target = device.value_or(runtime::kNpu);
  TORCH_CHECK(target.is_privateuseone(), "empty_with_format: expected an npu device, but got ",
              target);
  const Format format = runtime::granted_format(format_info(number).format, std::ssize(sizes));
  at::Tensor result = at::empty(sizes, dtype, layout, target, pin_memory, std::nullopt);
  runtime::set_format(*result.unsafeGetTensorImpl(), format);
  return result;
}

}  // namespace

// Composites, so that gradients and fake tensors need nothing more.
TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def("get_npu_format(Tensor self) -> int", get_npu_format);
  m.def(
      "npu_format_cast(Tensor self, int acl_format, *, int? customize_dtype=None, int? "
      "input_dtype=None) -> Tensor",
      format_cast);
  m.def("_npu_format_cast(Tensor self, int acl_format) -> Tensor",
        [](const at::Tensor& self, int64_t format) { return format_cast(self, format, {}, {}); });
  m.def(
      "npu_format_cast.Tensor(Tensor self, Tensor dst, *, int? customize_dtype=None, int? "
      "input_dtype=None) -> Tensor",
      format_cast_like);
  m.def(
      "npu_format_cast_(Tensor(a!) self, Tensor src, *, int? customize_dtype=None, int? "
      "input_dtype=None) -> Tensor(a!)",
      copy_keeping_format);
  m.def(
      "npu_format_cast_.acl_format(Tensor(a!) self, int acl_format, *, int? customize_dtype=None, "
      "int? input_dtype=None) -> Tensor(a!)",
      format_cast_);
  m.def(
      "empty_with_format(int[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? "
      "device=None, bool? pin_memory=None, int acl_format=2) -> Tensor",
      empty_with_format);
  // Not an `allocation`, which a graph would not repeat: the result must get its label.
  for (const char* name : {"npu::get_npu_format", "npu::empty_with_format"})
    core::declare_effects(name, {.work = core::Work::metadata});
  for (const char* name :
       {"npu::npu_format_cast", "npu::_npu_format_cast", "npu::npu_format_cast_"})
    core::declare_effects(name, {.work = core::Work::kernel});
}

}  // namespace softnpu::ops::THIS_FILE
