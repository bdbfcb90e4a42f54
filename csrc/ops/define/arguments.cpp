#include "ops/define/arguments.h"

namespace softnpu::ops {
namespace {

bool is_absent(const c10::IValue& value) {
  return value.isNone() || (value.isTensor() && !value.toTensor().defined());
}

bool is_given(const c10::Argument& argument, const c10::IValue& value) {
  if (is_absent(value) || (value.isList() && value.toListRef().empty())) return false;
  const std::optional<c10::IValue>& usual = argument.default_value();
  if (!usual || usual->isNone()) return true;
  if (value.isScalar() && usual->isScalar())
    return value.toScalar().toDouble() != usual->toScalar().toDouble();
  return value != *usual;
}

int64_t to_integer(const c10::IValue& value) {
  return value.toSymInt().guard_int(__FILE__, __LINE__);
}

}  // namespace

const c10::IValue* Arguments::find(std::string_view name) const {
  const auto& declared = schema_.arguments();
  const auto found = std::ranges::find(declared, name, &c10::Argument::name);
  if (found == declared.end()) return nullptr;
  const c10::IValue& value = values_[found - declared.begin()];
  return is_absent(value) ? nullptr : &value;
}

const c10::IValue* Arguments::read(std::string_view name) const {
  const c10::IValue* value = find(name);
  if (value != nullptr) read_.set(value - values_.data());
  return value;
}

bool Arguments::has(std::string_view name) const { return find(name) != nullptr; }

std::string_view Arguments::name_among(std::initializer_list<std::string_view> names) const {
  const auto* found = std::ranges::find_if(names, [&](std::string_view name) {
    return schema_.argumentIndexWithName(name).has_value();
  });
  return found != names.end() ? *found : *names.begin();
}

const c10::IValue& Arguments::operator[](std::string_view name) const {
  const c10::IValue* value = read(name);
  TORCH_CHECK(value != nullptr, name, " is required here, but got None");
  return *value;
}

Tensor Arguments::tensor(std::string_view name) const {
  const c10::IValue* value = read(name);
  return value != nullptr ? value->toTensor() : Tensor();
}

std::vector<Tensor> Arguments::tensors(std::string_view name) const {
  const c10::IValue* value = read(name);
  return value != nullptr ? value->toTensorVector() : std::vector<Tensor>();
}

std::vector<int64_t> Arguments::integers(std::string_view name) const {
  std::vector<int64_t> numbers;
  if (const c10::IValue* value = read(name))
    std::ranges::transform(value->toListRef(), std::back_inserter(numbers), to_integer);
  return numbers;
}

int64_t Arguments::integer(std::string_view name, std::optional<int64_t> fallback) const {
  return fallback && !has(name) ? *fallback : to_integer((*this)[name]);
}

double Arguments::real(std::string_view name, std::optional<double> fallback) const {
  return fallback && !has(name) ? *fallback : (*this)[name].toScalar().toDouble();
}

bool Arguments::flag(std::string_view name, std::optional<bool> fallback) const {
  return fallback && !has(name) ? *fallback : (*this)[name].toBool();
}

std::string_view Arguments::text(std::string_view name,
                                 std::optional<std::string_view> fallback) const {
  return fallback && !has(name) ? *fallback : (*this)[name].toStringView();
}

void Arguments::accept_hints(std::initializer_list<std::string_view> names) const {
  for (const std::string_view name : names) read(name);
}

void Arguments::refuse_unread() const {
  // A body may stop early on fake tensors.
  if (are_fake()) return;
  for (size_t i = 0; i < values_.size(); ++i) {
    const c10::Argument& argument = schema_.arguments()[i];
    TORCH_CHECK_NOT_IMPLEMENTED(read_[i] || !is_given(argument, values_[i]), argument.name(),
                                " is not supported, or has no meaning beside the other arguments");
  }
}

bool Arguments::are_fake() const {
  return core::any_tensor(values_, std::mem_fn(&Tensor::is_meta));
}

}  // namespace softnpu::ops
