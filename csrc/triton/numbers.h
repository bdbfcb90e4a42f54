// Between lanes and the bits of narrower types.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <cmath>

#include "triton/program.h"

namespace softnpu::triton {

inline Lane wrap(uint64_t value, Type type) {
  const int unused = 64 - type.bits;
  return static_cast<Lane>(value << unused) >> unused;
}

inline uint64_t unsigned_bits(Lane value, Type type) {
  return value & (~uint64_t{0} >> (64 - type.bits));
}

// Calls visit(T()) for a floating format that is narrower than a lane.
template <class Visit>
void with_narrow_float(Type type, const Visit& visit) {
  switch (type.format) {
    case Format::e4m3: return visit(c10::Float8_e4m3fn());
    case Format::e5m2: return visit(c10::Float8_e5m2());
    case Format::half: return visit(c10::Half());
    case Format::bfloat16: return visit(c10::BFloat16());
    case Format::single: return visit(float());
    case Format::integer:
    case Format::wide: return;
  }
}

template <class T>
struct NarrowFloat {
  using Bits = std::conditional_t<sizeof(T) == 4, int32_t,
                                  std::conditional_t<sizeof(T) == 2, int16_t, int8_t>>;
  static constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  static constexpr Lane kPayload = (Lane{1} << kMantissa) - 1;
  static constexpr Lane kWideMantissa = (Lane{1} << 52) - 1;

  static T round(double value) {
    // Triton's casts to eight bits saturate.
    const double most = static_cast<float>(std::numeric_limits<T>::max());
    return T(static_cast<float>(sizeof(T) == 1 ? std::clamp(value, -most, most) : value));
  }

  // A NaN keeps its payload both ways, because kernels move integers in floating blocks.
  static Lane decode(Lane bits) {
    const double value = static_cast<float>(std::bit_cast<T>(static_cast<Bits>(bits)));
    if (!std::isnan(value)) return lane_of(value);
    return (lane_of(value) & ~kWideMantissa) | ((bits & kPayload) << (52 - kMantissa));
  }

  static Lane encode(Lane lane) {
    const Lane bits = std::bit_cast<Bits>(round(real(lane)));
    const Lane payload = (lane >> (52 - kMantissa)) & kPayload;
    if (!std::isnan(real(lane)) || payload == 0 || std::is_same_v<T, c10::Float8_e4m3fn>)
      return bits;
    const Lane sign = std::numeric_limits<Bits>::min();
    return (lane < 0 ? sign : 0) | (bits & ~sign & ~kPayload) | payload;
  }
};

// An integer is its own bits.
inline Lane encode(Lane lane, Type type) {
  with_narrow_float(type, [&]<class T>(T) { lane = NarrowFloat<T>::encode(lane); });
  return lane;
}

inline Lane decode(Lane bits, Type type) {
  with_narrow_float(type, [&]<class T>(T) { bits = NarrowFloat<T>::decode(bits); });
  return bits;
}

// Makes exact results into values of the type.
void narrow(Lane* lanes, int64_t count, Type type);

}  // namespace softnpu::triton
