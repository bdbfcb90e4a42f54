// Operations on each lane. They compute in 64 bits, and then round or wrap to the result's type,
// which for sums, products, quotients and roots is exactly what that type's own arithmetic gives.
// The names are MLIR's and libdevice's.
#include <c10/util/Exception.h>

#include "triton/machine.h"
#include "triton/numbers.h"

namespace softnpu::triton {
namespace {

using Bits = uint64_t;  // for arithmetic that may wrap

template <class T>
Lane to_lane(T value) {
  if constexpr (std::is_same_v<T, bool>) return -Lane{value};
  return std::bit_cast<Lane>(std::conditional_t<std::is_floating_point_v<T>, double, Lane>(value));
}

template <class Function, class Result, class... Inputs>
void apply(const Instruction& it, Machine& machine, Result (*)(Inputs...)) {
  Lane* out = machine.at(it.result);
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    const std::array in{machine.operand(it, kIndex)...};
    for (int64_t i = 0, size = it.result.size; i < size; ++i)
      out[i] = to_lane(Function()(std::bit_cast<Inputs>(in[kIndex][i])...));
  }(std::index_sequence_for<Inputs...>());
}

// For a function whose results are values of their type already.
template <class Function>
Operation exact(Function /*function*/) {
  return [](const Instruction& it, Machine& machine) { apply<Function>(it, machine, +Function()); };
}

template <class Function>
Operation narrowed(Function /*function*/) {
  return [](const Instruction& it, Machine& machine) {
    apply<Function>(it, machine, +Function());
    narrow(machine.at(it.result), it.result.size, it.type);
  };
}

template <double (*kFunction)(double)>
Operation unary() {
  return narrowed([](double x) { return kFunction(x); });
}

template <double (*kFunction)(double, double)>
Operation binary() {
  return narrowed([](double x, double y) { return kFunction(x, y); });
}

// What C++ leaves undefined, such as a division by zero, must not stop the process: masked lanes
// hold anything. Operands of the unsigned operations arrive zero-extended.
Operations integer_operations() {
  return {
      {"addi", narrowed([](Bits x, Bits y) { return x + y; })},
      {"subi", narrowed([](Bits x, Bits y) { return x - y; })},
      {"muli", narrowed([](Bits x, Bits y) { return x * y; })},
      {"divsi",
       narrowed([](Lane x, Lane y) -> Bits { return y == -1 || y == 0 ? Bits(x) * y : x / y; })},
      {"remsi", exact([](Lane x, Lane y) { return y == -1 || y == 0 ? 0 : x % y; })},
      {"divui", narrowed([](Bits x, Bits y) { return y == 0 ? 0 : x / y; })},
      {"remui", narrowed([](Bits x, Bits y) { return y == 0 ? 0 : x % y; })},
      {"mulhiui", exact([](Bits x, Bits y) { return Bits((__uint128_t{x} * y) >> 64); })},
      {"andi", exact([](Lane x, Lane y) { return x & y; })},
      {"ori", exact([](Lane x, Lane y) { return x | y; })},
      {"xori", exact([](Lane x, Lane y) { return x ^ y; })},
      {"shli", narrowed([](Bits x, Bits y) { return y < 64 ? x << y : 0; })},
      {"shrui", narrowed([](Bits x, Bits y) { return y < 64 ? x >> y : 0; })},
      {"shrsi", exact([](Lane x, Bits y) { return x >> std::min<Bits>(y, 63); })},
      {"minsi", exact([](Lane x, Lane y) { return std::min(x, y); })},
      {"maxsi", exact([](Lane x, Lane y) { return std::max(x, y); })},
      {"minui", exact([](Bits x, Bits y) { return std::min(x, y); })},
      {"maxui", exact([](Bits x, Bits y) { return std::max(x, y); })},
      {"absi", narrowed([](Lane x) { return x < 0 ? -Bits(x) : x; })},
      {"eq", exact([](Lane x, Lane y) { return x == y; })},
      {"ne", exact([](Lane x, Lane y) { return x != y; })},
      {"slt", exact([](Lane x, Lane y) { return x < y; })},
      {"sle", exact([](Lane x, Lane y) { return x <= y; })},
      {"ult", exact([](Bits x, Bits y) { return x < y; })},
      {"ule", exact([](Bits x, Bits y) { return x <= y; })},
      {"addptr", exact([](Bits pointer, Bits count, Bits size) { return pointer + count * size; })},
      {"move", exact([](Lane x) { return x; })},
      {"select", exact([](Lane mask, Lane x, Lane y) { return (x & mask) | (y & ~mask); })},
  };
}

Operations floating_operations() {
  return {
      {"addf", narrowed([](double x, double y) { return x + y; })},
      {"subf", narrowed([](double x, double y) { return x - y; })},
      {"mulf", narrowed([](double x, double y) { return x * y; })},
      {"divf", narrowed([](double x, double y) { return x / y; })},
      {"fma", narrowed([](double x, double y, double z) { return std::fma(x, y, z); })},
      {"rsqrt", narrowed([](double x) { return 1 / std::sqrt(x); })},
      {"absf", exact([](double x) { return std::abs(x); })},
      {"minnumf", exact([](double x, double y) { return x < y || std::isnan(y) ? x : y; })},
      {"maxnumf", exact([](double x, double y) { return x > y || std::isnan(y) ? x : y; })},
      {"minimumf", exact([](double x, double y) { return x < y || std::isnan(x) ? x : y; })},
      {"maximumf", exact([](double x, double y) { return x > y || std::isnan(x) ? x : y; })},
      {"oeq", exact([](double x, double y) { return x == y; })},
      {"une", exact([](double x, double y) { return x != y; })},
      {"olt", exact([](double x, double y) { return x < y; })},
      {"ole", exact([](double x, double y) { return x <= y; })},
      {"isnan", exact([](double x) { return std::isnan(x); })},
      {"isinf", exact([](double x) { return std::isinf(x); })},
      {"isfinited", exact([](double x) { return std::isfinite(x); })},
      {"signbit", exact([](double x) { return std::signbit(x); })},
  };
}

Operations library_operations() {
  return {
      {"acos", unary<std::acos>()},    {"acosh", unary<std::acosh>()},
      {"asin", unary<std::asin>()},    {"asinh", unary<std::asinh>()},
      {"atan", unary<std::atan>()},    {"atanh", unary<std::atanh>()},
      {"cbrt", unary<std::cbrt>()},    {"ceil", unary<std::ceil>()},
      {"cos", unary<std::cos>()},      {"cosh", unary<std::cosh>()},
      {"erf", unary<std::erf>()},      {"erfc", unary<std::erfc>()},
      {"exp", unary<std::exp>()},      {"exp2", unary<std::exp2>()},
      {"expm1", unary<std::expm1>()},  {"floor", unary<std::floor>()},
      {"log", unary<std::log>()},      {"log10", unary<std::log10>()},
      {"log1p", unary<std::log1p>()},  {"log2", unary<std::log2>()},
      {"rint", unary<std::rint>()},    {"round", unary<std::round>()},
      {"sin", unary<std::sin>()},      {"sinh", unary<std::sinh>()},
      {"sqrt", unary<std::sqrt>()},    {"tan", unary<std::tan>()},
      {"tanh", unary<std::tanh>()},    {"trunc", unary<std::trunc>()},
      {"atan2", binary<std::atan2>()}, {"copysign", binary<std::copysign>()},
      {"hypot", binary<std::hypot>()}, {"pow", binary<std::pow>()},
      {"remf", binary<std::fmod>()},
  };
}

// Saturates, and makes NaN zero.
template <class Integer>
void to_integer(const Instruction& it, Machine& machine) {
  const Integer most = std::numeric_limits<Integer>::max() >> (64 - it.type.bits);
  const Integer least = std::is_signed_v<Integer> ? ~most : 0;
  const Block in = machine.operand(it, 0);
  Lane* out = machine.at(it.result);
  for (int64_t i = 0; i < it.result.size; ++i) {
    const double x = std::isnan(real(in[i])) ? 0 : real(in[i]);
    const Integer value =
        x >= static_cast<double>(most) ? most : static_cast<Integer>(std::max<double>(x, least));
    out[i] = wrap(value, it.type);
  }
}

template <class Convert>
void convert_floats(const Instruction& it, Machine& machine) {
  const Block in = machine.operand(it, 0);
  Lane* out = machine.at(it.result);
  with_narrow_float(it.type, [&]<class T>(T) {
    for (int64_t i = 0, size = it.result.size; i < size; ++i)
      out[i] = Convert()(NarrowFloat<T>(), in[i]);
  });
}

Operations conversions() {
  const auto to_bits = [](auto format, Lane x) { return format.encode(x); };
  const auto from_bits = [](auto format, Lane x) { return format.decode(x); };
  const auto toward_zero = [](auto format, Lane x) {
    const Lane bits = format.encode(x);
    return format.decode(bits - (std::abs(real(format.decode(bits))) > std::abs(real(x))));
  };
  return {
      {"narrow", narrowed([](Lane x) { return x; })},
      {"sitofp", narrowed([](Lane x) { return static_cast<double>(x); })},
      {"uitofp", narrowed([](Bits x) { return static_cast<double>(x); })},
      {"fptosi", to_integer<Lane>},
      {"fptoui", to_integer<Bits>},
      // These three are only for formats under 64 bits.
      {"encode", convert_floats<decltype(to_bits)>},
      {"decode", convert_floats<decltype(from_bits)>},
      {"round_toward_zero", convert_floats<decltype(toward_zero)>},
  };
}

}  // namespace

void narrow(Lane* lanes, int64_t count, Type type) {
  if (type.format == Format::integer && type.bits < 64) {
    for (int64_t i = 0; i < count; ++i) lanes[i] = wrap(lanes[i], type);
  }
  with_narrow_float(type, [&]<class T>(T) {
    for (int64_t i = 0; i < count; ++i)
      lanes[i] = lane_of(static_cast<float>(NarrowFloat<T>::round(real(lanes[i]))));
  });
}

Operations elementwise_operations() {
  Operations all = integer_operations();
  all.merge(floating_operations());
  all.merge(library_operations());
  all.merge(conversions());
  return all;
}

}  // namespace softnpu::triton
