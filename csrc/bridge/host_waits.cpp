#include "bridge/host_waits.h"

#include "bridge/plan.h"

namespace softnpu::bridge {
namespace {

template <class Predicate>
bool any_tensor(const c10::IValue& value, const Predicate& holds) {
  bool found = false;
  visit_tensors(value,
                [&](const at::Tensor& tensor) { found |= tensor.defined() && holds(tensor); });
  return found;
}

bool is_mask(const at::Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

bool is_device_mask(const at::Tensor& index) { return index.is_privateuseone() && is_mask(index); }

// By a blocking copy.
bool is_uploaded(const at::Tensor& index) {
  return index.is_cpu() && index.dim() > 0 &&
         (is_mask(index) ? index.any().item<bool>() : index.numel() > 0);
}

}  // namespace

// PyTorch's tag covers every call of an operator; these are the calls that it wrongs.
bool has_dynamic_shape(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  if (!op.hasTag(at::Tag::dynamic_output_shape)) return false;
  if (schema.name() == "aten::index") return any_tensor(arguments[1], is_device_mask);
  if (schema.name() == "aten::one_hot") return arguments[1].toInt() < 0;
  if (schema.name() == "aten::_ctc_loss")
    return any_tensor(arguments[2], std::mem_fn(&at::Tensor::is_privateuseone));
  const std::optional<int> size = schema.argumentIndexWithName("output_size");
  return !size || arguments[*size].isNone();
}

bool synchronizes(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  if (op.hasTag(at::Tag::data_dependent_output) || has_dynamic_shape(op, arguments)) return true;
  const std::string& name = op.schema().name();
  if (name == "aten::index") return any_tensor(arguments[1], is_uploaded);
  if (name != "aten::_index_put_impl_") return false;
  // One value under one mask is a masked fill.
  int indices = 0;
  visit_tensors(arguments[1], [&](const at::Tensor& index) { indices += index.defined(); });
  const bool fills = indices == 1 && arguments[2].toTensor().numel() == 1 && !arguments[3].toBool();
  return any_tensor(arguments[1], is_uploaded) ||
         (!fills && any_tensor(arguments[1], is_device_mask));
}

}  // namespace softnpu::bridge
