// Loads, stores and atomics. Their first operands are pointers and a mask, and their first number
// is the count of elements. Loads and stores move bits, which other instructions encode and decode.
#include <c10/util/Exception.h>

#include <cstring>

#include "graph/undo_log.h"
#include "triton/machine.h"
#include "triton/numbers.h"

namespace softnpu::triton {
namespace {

[[noreturn]] void refuse_access(const Instruction& it, const Machine& machine, Lane pointer) {
  const std::string start = machine.describe(it) + it.text;
  const Allocation* tensor = machine.memory.tensor_of(pointer);
  TORCH_CHECK_INDEX(tensor != nullptr, start, " reaches the address 0x", std::hex,
                    address_of(pointer), ", which lies in no tensor");
  const Parameter& parameter = machine.program.parameters[origin_of(pointer) - 1];
  const int64_t size = std::max<int64_t>(parameter.element_bytes, 1);
  const auto distance = static_cast<int64_t>(address_of(pointer) - tensor->begin);
  C10_THROW_ERROR(IndexError,
                  c10::str(start, " reaches element ", distance / size, " of ", parameter.name,
                           ", which has ", static_cast<int64_t>(tensor->bytes) / size));
}

// Calls visit(index, address, allocation) for each element that the mask leaves.
template <class Visit>
void for_each_access(const Instruction& it, Machine& machine, const Visit& visit) {
  const Block pointers = machine.operand(it, 0);
  const Block mask = machine.operand(it, 1);
  const size_t bytes = it.type.bits / 8;
  const Allocation* allocation = nullptr;
  // The pointers that the latest allocation allows, with their origin.
  uint64_t first = 0;
  uint64_t allowed = 0;
  for (int64_t i = 0, count = it.numbers[0]; i < count; ++i) {
    if (mask[i] == 0) continue;
    const Lane pointer = pointers[i];
    if (pointer - first >= allowed) [[unlikely]] {
      allocation = machine.memory.find(pointer, bytes);
      if (allocation == nullptr) refuse_access(it, machine, pointer);
      first = pointer - address_of(pointer) + allocation->begin;
      allowed = allocation->bytes - bytes + 1;
    }
    visit(i, std::bit_cast<char*>(address_of(pointer)), *allocation);
  }
}

// Refuses a write before any of it is done, and tells a capture what it will overwrite.
void prepare_write(const Instruction& it, Machine& machine) {
  graph::UndoLog* log = graph::UndoLog::listening();
  if (log == nullptr) return for_each_access(it, machine, [](auto&&...) {});
  std::span<const char> run;
  std::shared_ptr<void> hold;
  for_each_access(it, machine, [&](int64_t, const char* address, const Allocation& allocation) {
    if (address != run.data() + run.size() || allocation.hold != hold) {
      log->save_bytes(hold, run);
      run = {address, 0};
      hold = allocation.hold;
    }
    run = {run.data(), run.size() + it.type.bits / 8};
  });
  log->save_bytes(hold, run);
}

template <class Visit>
void with_width(Type type, const Visit& visit) {
  switch (type.bits) {
    case 8: return visit(int8_t{0});
    case 16: return visit(int16_t{0});
    case 32: return visit(int32_t{0});
    default: return visit(int64_t{0});
  }
}

// A masked element is zero.
void load(const Instruction& it, Machine& machine) {
  Lane* out = machine.at(it.result);
  std::fill_n(out, it.result.size, 0);
  with_width(it.type, [&](auto bits) {
    for_each_access(it, machine, [&](int64_t i, const char* address, const Allocation&) {
      std::memcpy(&bits, address, sizeof bits);
      out[i] = bits;
    });
  });
}

void store(const Instruction& it, Machine& machine) {
  prepare_write(it, machine);
  const Block values = machine.operand(it, 2);
  with_width(it.type, [&](auto bits) {
    for_each_access(it, machine, [&](int64_t i, char* address, const Allocation&) {
      bits = values[i];
      std::memcpy(address, &bits, sizeof bits);
    });
  });
}

// In the order of Triton's RMWOp, from 1. The last has a fourth operand to compare with.
enum class Atomic : uint8_t {
  bit_and = 1,
  bit_or,
  bit_xor,
  add,
  fadd,
  max,
  min,
  umax,
  umin,
  swap,
  cas
};

Lane combine(Atomic kind, Type type, Lane old, Lane value) {
  switch (kind) {
    case Atomic::bit_and: return old & value;
    case Atomic::bit_or: return old | value;
    case Atomic::bit_xor: return old ^ value;
    case Atomic::add: return static_cast<Lane>(static_cast<uint64_t>(old) + value);
    case Atomic::fadd: return lane_of(real(old) + real(value));
    case Atomic::max: return std::max(old, value);
    case Atomic::min: return std::min(old, value);
    case Atomic::umax: return unsigned_bits(old, type) > unsigned_bits(value, type) ? old : value;
    case Atomic::umin: return unsigned_bits(old, type) < unsigned_bits(value, type) ? old : value;
    default: return value;
  }
}

// numbers: also the kind. The grid runs on one thread, so nothing needs a lock.
void atomic(const Instruction& it, Machine& machine) {
  prepare_write(it, machine);
  const auto kind = static_cast<Atomic>(it.numbers[1]);
  Lane* out = machine.at(it.result);
  std::fill_n(out, it.result.size, 0);
  for_each_access(it, machine, [&](int64_t i, char* address, const Allocation&) {
    Lane bits = 0;
    std::memcpy(&bits, address, it.type.bits / 8);
    out[i] = decode(wrap(bits, it.type), it.type);
    if (kind == Atomic::cas && out[i] != machine.operand(it, 3)[i]) return;
    bits = encode(combine(kind, it.type, out[i], machine.operand(it, 2)[i]), it.type);
    std::memcpy(address, &bits, it.type.bits / 8);
  });
}

}  // namespace

const Allocation* Memory::find(Lane pointer, size_t bytes) {
  const uintptr_t address = address_of(pointer);
  const Allocation* allocation = tensor_of(pointer);
  if (origin_of(pointer) == 0) {
    if (!latest_.covers(address, bytes)) latest_ = runtime::allocation_at(address);
    allocation = &latest_;
  }
  return allocation != nullptr && allocation->covers(address, bytes) ? allocation : nullptr;
}

Operations memory_operations() { return {{"load", load}, {"store", store}, {"atomic", atomic}}; }

}  // namespace softnpu::triton
