#include "core/effects.h"

#include <algorithm>

namespace softnpu::core {
namespace {

EffectsTable& effects_table() {
  // Never destroyed: a thread may still call an operator while the process exits.
  static auto* table = [] {
    auto* made = new EffectsTable;
    declare_aten_effects(*made);
    return made;
  }();
  return *table;
}

}  // namespace

const EffectsTable& declared_effects() { return effects_table(); }

void declare_effects(std::string name, Effects effects) {
  effects_table().emplace(std::move(name), std::move(effects));
}

const Effects& effects_of(const c10::OperatorHandle& op) {
  static const Effects kForeign{.work = Work::as_dispatched, .writes = Writes::unknown};
  static const Effects kOrdinary{.work = Work::as_dispatched};
  static const Effects kView{.work = Work::metadata};
  const EffectsTable& table = declared_effects();
  auto found = table.find(c10::toString(op.operator_name()));
  if (found == table.end()) found = table.find(op.operator_name().name);
  if (found != table.end()) return found->second;
  if (!is_aten(op)) return kForeign;
  return is_view(op) || op.hasTag(at::Tag::inplace_view) ? kView : kOrdinary;
}

bool is_view(const c10::OperatorHandle& op) {
  return is_aten(op) && std::ranges::any_of(op.schema().returns(), [](const c10::Argument& result) {
           return result.alias_info() != nullptr && !is_written(result);
         });
}

}  // namespace softnpu::core
