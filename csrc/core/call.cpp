#include "core/call.h"

namespace softnpu::core {

bool is_intercepted(Values arguments) {
  using Key = c10::DispatchKey;
  // Not the wrapper of torch.func.grad, whose further calls no observer sees.
  constexpr c10::DispatchKeySet kWrappers(
      {Key::Python, Key::Functionalize, Key::FuncTorchBatched, Key::Batched});
  return any_tensor(arguments,
                    [&](const at::Tensor& tensor) { return tensor.key_set().has_any(kWrappers); });
}

Placement::Placement(Values arguments) {
  for (const c10::IValue& value : arguments) {
    if (value.isDevice() && value.toDevice().is_privateuseone()) named = value.toDevice();
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!of_tensors && tensor.is_privateuseone()) of_tensors = tensor.device();
    });
  }
}

const c10::IValue& Call::operator[](std::string_view argument) const {
  static const c10::IValue kNone;
  const std::optional<int> position = op.schema().argumentIndexWithName(argument);
  return position ? arguments[*position] : kNone;
}

std::optional<Use> Call::use_of(size_t position) const {
  const c10::Argument& argument = op.schema().arguments()[position];
  const auto is_among = [&](const Names& names) {
    return std::ranges::count(names, argument.name()) > 0;
  };
  if (is_among(effects.shape_only)) return std::nullopt;
  const bool is_hidden_write =
      is_among(effects.hidden_writes) && (*this)["training"].toOptional<bool>().value_or(true);
  return Use{is_written(argument) || is_hidden_write, is_among(effects.partial)};
}

Wait Call::wait() const {
  if (effects.waits != nullptr) return effects.waits(*this);
  if (op.hasTag(at::Tag::data_dependent_output)) return Wait::for_value;
  return op.hasTag(at::Tag::dynamic_output_shape) ? Wait::for_shape : Wait::none;
}

std::optional<Copy> Call::as_copy() const {
  const bool has_target = name() == "aten::copy_";
  if (!has_target && name() != "aten::_to_copy" && name() != "aten::clone") return std::nullopt;
  const Call& call = *this;
  const at::Tensor& self = call["self"].toTensor();
  return Copy{.source = has_target ? call["src"].toTensor() : self,
              .target = call["device"].toOptional<c10::Device>().value_or(self.device()),
              .dtype = call["dtype"].toOptional<at::ScalarType>().value_or(self.scalar_type()),
              .non_blocking = call["non_blocking"].toOptional<bool>().value_or(false)};
}

std::span<const std::string_view> Call::updatable() const {
  if (effects.updatable_if != nullptr && !effects.updatable_if(*this)) return {};
  return effects.updatable;
}

}  // namespace softnpu::core
