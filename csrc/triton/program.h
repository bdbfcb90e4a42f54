// A Triton kernel, as a list of instructions that each work on whole blocks.
// softnpu/_backend/triton/ makes it from Triton's IR, and answers for its offsets and sizes.
#pragma once

#include <bit>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace softnpu::triton {

// One element of a block. An integer is sign-extended, so true is -1. A floating number of any
// format is the bits of a double. memory.h describes a pointer.
using Lane = int64_t;

inline double real(Lane lane) { return std::bit_cast<double>(lane); }
inline Lane lane_of(double value) { return std::bit_cast<Lane>(value); }

enum class Format : uint8_t { integer, e4m3, e5m2, half, bfloat16, single, wide };

struct Type {
  Format format = Format::integer;
  int bits = 64;
};

// A place among a machine's lanes. A block whose elements are all equal takes only one.
struct Register {
  int64_t offset = 0;
  int64_t size = 0;
};

struct Machine;
struct Instruction;
using Operation = void (*)(const Instruction&, Machine&);
using Operations = std::map<std::string_view, Operation>;

struct Instruction {
  Operation run;
  Type type;  // of the result, or of the elements in memory
  Register result;
  std::vector<Register> operands;
  std::vector<int64_t> numbers;  // each operation says what they are
  std::string text;
  std::string place;  // the kernel's file and line
};

struct Parameter {
  std::string name;
  int64_t offset;
  int64_t element_bytes;  // 0 unless it is a pointer
  bool is_written;
};

struct Program {
  std::string name;
  std::vector<Parameter> parameters;
  std::vector<Instruction> instructions;
  int64_t lanes;
  bool is_ordered;  // it has atomics or prints, so its grid runs on one thread
};

// By the names in MLIR, such as "bf16" and "i32".
Type type_named(std::string_view name);
// Throws NotImplementedError, with `place`, if there is none.
Operation operation_named(std::string_view name, std::string_view place);

}  // namespace softnpu::triton
