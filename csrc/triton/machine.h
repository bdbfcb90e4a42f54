// Runs one program of a grid at a time.
#pragma once

#include <array>
#include <span>

#include "triton/memory.h"

namespace softnpu::triton {

using Grid = std::array<int64_t, 3>;

// Reads a register, whether that holds every element or one for all.
class Block {
 public:
  Block(const Lane* lanes, int64_t size) : lanes_(lanes), mask_(size == 1 ? 0 : -1) {}
  Lane operator[](int64_t index) const { return lanes_[index & mask_]; }

 private:
  const Lane* lanes_;
  int64_t mask_;
};

struct Machine {
  Machine(const Program& program, const Grid& grid, std::span<const Lane> arguments,
          std::span<const Allocation> tensors);

  // Returns the number of lanes that it computed.
  int64_t run(int64_t position_in_grid);

  Lane* at(const Register& place) const { return lanes + place.offset; }
  Block operand(const Instruction& instruction, size_t index) const {
    return {at(instruction.operands[index]), instruction.operands[index].size};
  }
  // The start of an error's message.
  std::string describe(const Instruction& instruction) const;

  const Program& program;
  Grid grid;
  Grid program_id{};
  std::span<const Lane> arguments;
  Memory memory;
  Lane* lanes;  // the thread's own
  size_t next = 0;
};

Operations elementwise_operations();
Operations block_operations();
Operations memory_operations();

}  // namespace softnpu::triton
