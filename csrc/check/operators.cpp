#include "check/operators.h"

#include <algorithm>

#include "check/model.h"
#include "check/reporting.h"

namespace softnpu::check {
namespace {

using Key = c10::DispatchKey;
using Names = std::initializer_list<std::string_view>;

bool starts_with_any(std::string_view name, Names prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool is_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !is_written(result);
  });
}

Role role_of(const Operator& op, std::string_view name) {
  const auto has = [&](Key key) { return op.handle.hasKernelForDispatchKey(key); };
  if (starts_with_any(op.name, {"npu::", "atb::", "softnpu::"}))
    return starts_with_any(name, {"get_", "empty"}) ? Role::bookkeeping : Role::kernel;
  const bool decomposes = has(Key::CompositeImplicitAutograd);
  const bool is_composite = decomposes || has(Key::CompositeExplicitAutograd) ||
                            has(Key::CompositeExplicitAutogradNonFunctional);
  // Another library's kernel for this device can only be made of operators.
  if (!op.is_aten) return op.support.falls_back ? Role::kernel : Role::composite;
  if (op.is_view) return decomposes ? Role::composite : Role::bookkeeping;
  if (op.handle.hasTag(at::Tag::inplace_view) ||
      starts_with_any(
          name, {"empty", "_empty", "new_empty", "is_pinned", "is_set_to", "is_coalesced",
                 "record_stream", "_has_", "_unsafe_view", "_lazy_clone", "_efficientzerotensor",
                 "_fused_sdp_choice", "_nnz", "_nested_get_"}))
    return Role::bookkeeping;
  // Our recurrent layers call no operator that would show their work.
  if (op.support.has_kernel || starts_with_any(name, {"rnn_", "gru", "lstm"})) return Role::kernel;
  return !is_composite || (!decomposes && has(Key::PrivateUse1)) ? Role::kernel : Role::composite;
}

// Whether indices, a table or later NumPy code choose which part of this argument is used.
bool is_partial(const Operator& op, std::string_view name, size_t position) {
  if (op.is_aten) {
    return position == 0 && starts_with_any(name, {"index", "_index", "_unsafe_index", "gather",
                                                   "scatter", "take", "put", "masked_", "embedding",
                                                   "_embedding", "fill_diagonal", "resolve_conj"});
  }
  return op.handle.schema().argumentIndexWithName("block_table").has_value() ||
         std::ranges::any_of(Names{"cache", "paged", "scatter", "gather"},
                             [&](auto word) { return name.find(word) != std::string_view::npos; });
}

bool is_enumeration(const c10::Argument& argument) {
  return std::ranges::count(Names{"dtype", "layout", "device"}, argument.name()) > 0;
}

Operator describe(const c10::OperatorHandle& handle) {
  const c10::FunctionSchema& schema = handle.schema();
  Operator op{handle, schema.name(), frontend().describe(schema)};
  const std::string_view name = std::string_view(op.name).substr(op.name.find("::") + 2);
  op.is_aten = op.name.starts_with("aten::");
  op.decomposes = op.is_aten && handle.hasKernelForDispatchKey(Key::CompositeImplicitAutograd);
  op.is_view = op.is_aten && is_view(schema);
  op.role = role_of(op, name);
  op.is_copy = op.is_aten && (name == "copy_" || name == "_to_copy" || name == "clone");
  op.may_block =
      handle.hasTag(at::Tag::data_dependent_output) || handle.hasTag(at::Tag::dynamic_output_shape);
  op.has_autocast = handle.hasKernelForDispatchKey(Key::AutocastPrivateUse1);
  op.has_own_gradient = op.role == Role::kernel && (!op.is_aten || op.decomposes);
  const bool takes_only_shapes = name.ends_with("_like") || name.starts_with("new_");
  for (const c10::Argument& argument : schema.arguments()) {
    op.parameters.push_back(
        {.is_read = !takes_only_shapes,
         .is_written = is_written(argument),
         .is_partial = is_partial(op, name, op.parameters.size()),
         .is_judged = is_enumeration(argument) ||
                      std::ranges::count(op.support.arguments, argument.name()) > 0});
  }
  return op;
}

}  // namespace

// A record's name points into its schema, so the address tells overloads apart at no cost. Only a
// library that was unloaded can leave that address to another operator.
const Operator* operator_of(const at::RecordFunction& record) {
  const char* name = record.name();
  const Operator* known = nullptr;
  {
    const LockedModel model;
    if (const auto found = model->operators.find(name); found != model->operators.end())
      known = found->second;
  }
  if (known != nullptr && known->is_aten) return known;
  const std::optional<c10::OperatorName> full_name = record.operator_name();
  const auto handle =
      full_name ? c10::Dispatcher::singleton().findSchema(*full_name) : std::nullopt;
  if (!handle) return nullptr;
  if (known != nullptr && known->handle == *handle && known->name == name &&
      known->parameters.size() == handle->schema().arguments().size())
    return known;
  const auto* op = new Operator(describe(*handle));
  return LockedModel()->operators[name] = op;
}

}  // namespace softnpu::check
