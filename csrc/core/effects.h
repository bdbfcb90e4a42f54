// What an operator does beyond what its schema and tags say. The checker, graphs and the profiler
// read this, and guess nothing from an operator's name.
//
// Ascend's operators declare it beside their schemas. PyTorch's are in aten_effects.cpp.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace softnpu::core {

class Call;

using Names = std::vector<std::string_view>;

// What the chip would do for a call.
enum class Work : uint8_t {
  as_dispatched,  // a kernel, or the operators that it calls: the dispatcher's tables tell
  kernel,         // one launch, however it is done here
  allocation,     // uninitialised memory, and nothing else
  metadata,       // no element is touched: a view, a change of shape, a question
};

// How much of a written argument may change, which is what a capture has to undo.
enum class Writes : uint8_t {
  whole,
  by_index,  // the part of the first argument that ATen's kind of indices choose
  slots,     // what goes through ops::scatter_slots
  unknown,   // or of any other argument: another library's schemas often hide their writes
};

// Why the host waits for the device before a call returns.
enum class Wait : uint8_t {
  none,
  for_value,    // as item() does
  for_shape,    // that of a result depends on the data
  for_indices,  // they are uploaded by a blocking copy, or a mask among them is counted
  for_fill,     // one value goes under one mask, which the chip counts, and CUDA does not
};

// The names are those of arguments.
struct Effects {
  Work work = Work::kernel;
  Writes writes = Writes::whole;
  // Written although the schema does not say so, unless the call's `training` is false.
  Names hidden_writes;
  Names partial;     // indices or a table choose the elements that are read or written
  Names shape_only;  // their elements are not used
  // Null leaves it to the tags data_dependent_output and dynamic_output_shape.
  Wait (*waits)(const Call&) = nullptr;
  Names updatable;                              // lengths that NPUGraph.update() may replace
  bool (*updatable_if)(const Call&) = nullptr;  // null for always
};

// By name. One without an overload, such as "aten::empty", covers those that have no entry.
using EffectsTable = std::map<std::string, Effects, std::less<>>;

const EffectsTable& declared_effects();
// Only while the library loads.
void declare_effects(std::string name, Effects effects);
void declare_aten_effects(EffectsTable& table);

// Of any operator, declared or not. The result lives as long as the process.
const Effects& effects_of(const c10::OperatorHandle& op);

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

inline bool is_aten(const c10::OperatorHandle& op) {
  return op.operator_name().name.starts_with("aten::");
}

// Whether it is one of ATen's views.
bool is_view(const c10::OperatorHandle& op);

}  // namespace softnpu::core
