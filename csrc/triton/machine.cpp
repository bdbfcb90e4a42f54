#include "triton/machine.h"

#include <c10/util/Exception.h>

#include <iostream>
#include <sstream>

#include "triton/numbers.h"

namespace softnpu::triton {
namespace {

// numbers: the instruction to go on with.
void jump(const Instruction& it, Machine& machine) { machine.next = it.numbers[0]; }

void jump_unless(const Instruction& it, Machine& machine) {
  if (machine.operand(it, 0)[0] == 0) jump(it, machine);
}

// numbers: the axis.
template <Grid Machine::* kField>
void read_grid(const Instruction& it, Machine& machine) {
  *machine.at(it.result) = (machine.*kField).at(it.numbers[0]);
}

void check_all(const Instruction& it, Machine& machine) {
  const Lane* values = machine.at(it.operands[0]);
  TORCH_CHECK(std::count(values, values + it.operands[0].size, 0) == 0, machine.describe(it),
              "an assertion failed: ", it.text);
}

// numbers: the count of elements, and whether they are signed, and shown in hexadecimal.
void print(const Instruction& it, Machine& machine) {
  const auto [x, y, z] = machine.program_id;
  std::ostringstream line;
  line << "pid (" << x << ", " << y << ", " << z << ")" << it.text;
  for (int64_t i = 0; i < it.numbers[0]; ++i) {
    const Lane value = machine.operand(it, 0)[i];
    const uint64_t bits = unsigned_bits(encode(value, it.type), it.type);
    line << (i > 0 ? " " : "");
    if (it.numbers[2] != 0) {
      line << "0x" << std::hex << bits;
    } else if (it.type.format != Format::integer) {
      line << real(value);
    } else {
      it.numbers[1] != 0 ? line << value : line << bits;
    }
  }
  std::cout << line.str() << '\n' << std::flush;
}

}  // namespace

Machine::Machine(const Program& program, const Grid& grid, std::span<const Lane> arguments,
                 std::span<const Allocation> tensors)
    : program(program), grid(grid), arguments(arguments), memory(tensors) {
  thread_local std::vector<Lane> kept;
  if (std::ssize(kept) < program.lanes) kept.resize(program.lanes);
  lanes = kept.data();
}

int64_t Machine::run(int64_t position) {
  program_id = {position % grid[0], position / grid[0] % grid[1], position / grid[0] / grid[1]};
  for (size_t i = 0; i < arguments.size(); ++i) lanes[program.parameters[i].offset] = arguments[i];
  // What an instruction costs before its first lane.
  constexpr int64_t kOverhead = 8;
  int64_t work = 0;
  for (next = 0; next < program.instructions.size();) {
    const Instruction& instruction = program.instructions[next++];
    instruction.run(instruction, *this);
    work += kOverhead + instruction.result.size;
  }
  return work;
}

std::string Machine::describe(const Instruction& instruction) const {
  return c10::str(instruction.place, ": in ", program.name, ", program (",
                  c10::Join(", ", program_id), "): ");
}

Type type_named(std::string_view name) {
  using enum Format;
  static const std::map<std::string_view, Type> kTypes{
      {"i1", {integer, 1}},   {"i8", {integer, 8}},     {"i16", {integer, 16}},
      {"i32", {integer, 32}}, {"i64", {integer, 64}},   {"f8E4M3FN", {e4m3, 8}},
      {"f8E5M2", {e5m2, 8}},  {"bf16", {bfloat16, 16}}, {"f16", {half, 16}},
      {"f32", {single, 32}},  {"f64", {wide, 64}}};
  const auto found = kTypes.find(name);
  TORCH_CHECK_NOT_IMPLEMENTED(found != kTypes.end(), "Triton on npu has no type ", name);
  return found->second;
}

Operation operation_named(std::string_view name, std::string_view place) {
  static const Operations kAll = [] {
    Operations all{{"jump", jump},
                   {"jump_unless", jump_unless},
                   {"get_program_id", read_grid<&Machine::program_id>},
                   {"get_num_programs", read_grid<&Machine::grid>},
                   {"assert", check_all},
                   {"print", print}};
    all.merge(elementwise_operations());
    all.merge(block_operations());
    all.merge(memory_operations());
    return all;
  }();
  const auto found = kAll.find(name);
  TORCH_CHECK_NOT_IMPLEMENTED(found != kAll.end(), place, ": Triton on npu has no ", name);
  return found->second;
}

}  // namespace softnpu::triton
