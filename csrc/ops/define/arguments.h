// The arguments of one call, by name. Variants of an operator differ in their schemas, and by name
// they can share a body.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

#include <bitset>
#include <string_view>

#include "core/tensors.h"

namespace softnpu::ops {

using at::Tensor;
using Results = std::vector<c10::IValue>;

// It notes which arguments were read, so that none can be ignored silently.
class Arguments {
 public:
  Arguments(const c10::FunctionSchema& schema, core::Values values)
      : schema_(schema), values_(values) {}

  // False for None, and for a name that this variant's schema lacks. It does not count as a read.
  bool has(std::string_view name) const;

  // For an argument that variants name differently: the one in this schema, or else the first.
  std::string_view name_among(std::initializer_list<std::string_view> names) const;

  // The schema must have the name, and the value must not be None.
  const c10::IValue& operator[](std::string_view name) const;

  // The rest give their fallback, or something undefined or empty, where `has` is false.
  Tensor tensor(std::string_view name) const;
  std::vector<Tensor> tensors(std::string_view name) const;
  std::vector<int64_t> integers(std::string_view name) const;
  int64_t integer(std::string_view name, std::optional<int64_t> fallback = {}) const;
  double real(std::string_view name, std::optional<double> fallback = {}) const;
  bool flag(std::string_view name, std::optional<bool> fallback = {}) const;
  std::string_view text(std::string_view name, std::optional<std::string_view> fallback = {}) const;

  // For tuning hints, which cannot change a result. docs/operators.md lists them.
  void accept_hints(std::initializer_list<std::string_view> names) const;

  // Throws NotImplementedError for an argument that was given and has not been read. It runs after
  // every body; a body that writes to its arguments calls it first.
  void refuse_unread() const;

  // Whether the tensors have shapes and no data, as under torch.compile.
  bool are_fake() const;

 private:
  const c10::IValue* find(std::string_view name) const;
  const c10::IValue* read(std::string_view name) const;

  const c10::FunctionSchema& schema_;
  core::Values values_;
  mutable std::bitset<64> read_;
};

}  // namespace softnpu::ops
