// The NEON of Armv8.0, which both sets share. arch/portable/ says what each primitive does.
//
// The clamps stay portable, as a comparison and a selection: `fmax` passes a NaN in either operand,
// and `fmaxnm` in neither.
#pragma once

#include <arm_neon.h>

#include "kernels/arch/vector_types.h"
#include "kernels/inlining.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// The product's tile is then 6 rows by 4 vectors: 24 sums, where four pipes with a latency of four
// cycles need 16. A step of 24 multiply-adds loads 4 vectors and 6 numbers.
inline constexpr int64_t kVectorRegisters = 32;

inline Vec fmadd(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

// The instruction overwrites its addend.
inline Vec extend_chain(Vec chain, Vec term) { return fmadd(term, term, chain); }

inline Vec sqrt(Vec value) { return vsqrtq_f32(value); }
inline bool any_nonzero(Vec value) { return vminvq_u32(vceqzq_f32(value)) == 0; }

inline Words zero_extend(HalfBits bits) { return vmovl_u16(bits); }
inline HalfBits high_halves(Words words) { return vshrn_n_u32(words, 16); }

inline Vec from_fp16(HalfBits bits) { return vcvt_f32_f16(vreinterpret_f16_u16(bits)); }
inline HalfBits to_fp16(Vec value) { return vreinterpret_u16_f16(vcvt_f16_f32(value)); }

// There are no masks, so the end of a row goes lane by lane. It does so inline, because a call
// preserves no whole vector register, and a tile would have to keep its sums in memory.
template <class V, class Lane>
SOFTNPU_INLINE inline V load_each_lane(const Lane* from, int64_t lanes) {
  V value{load_bits<Lane>(from)};
  if (lanes > 1) value[1] = load_bits<Lane>(from + 1);
  if (lanes > 2) value[2] = load_bits<Lane>(from + 2);
  if (lanes > 3) value[3] = load_bits<Lane>(from + 3);
  return value;
}

template <class V, class Lane>
SOFTNPU_INLINE inline void store_each_lane(Lane* to, V value, int64_t lanes) {
  store_bits<Lane>(to, value[0]);
  if (lanes > 1) store_bits<Lane>(to + 1, value[1]);
  if (lanes > 2) store_bits<Lane>(to + 2, value[2]);
  if (lanes > 3) store_bits<Lane>(to + 3, value[3]);
}

inline Vec load_first(const float* from, int64_t lanes) { return load_each_lane<Vec>(from, lanes); }
inline HalfBits load_first(const uint16_t* from, int64_t lanes) {
  return load_each_lane<HalfBits>(from, lanes);
}
inline void store_first(float* to, Vec value, int64_t lanes) { store_each_lane(to, value, lanes); }
inline void store_first(uint16_t* to, HalfBits value, int64_t lanes) {
  store_each_lane(to, value, lanes);
}

// The table is of bytes, so an offset n becomes the four numbers from 4n.
inline Vec gather_near(const float* from, Indices offsets) {
  const uint8x16x2_t table{load_bits<uint8x16_t>(from), load_bits<uint8x16_t>(from + kLanes)};
  return Vec(vqtbl2q_u8(table, uint8x16_t(Words(offsets) * 0x04040404U + 0x03020100U)));
}

inline Words multiply_pairs(Words left, Words right) {
  const auto a = int16x8_t(left);
  const auto b = int16x8_t(right);
  return Words(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
}

inline Words load_pairs(const int8_t* from) { return Words(vmovl_s8(vld1_s8(from))); }

inline Words zip_pairs(const int8_t* first, const int8_t* second) {
  const auto load = [](const int8_t* from) { return vcreate_s8(load_bits<uint32_t>(from)); };
  return Words(vmovl_s8(vzip1_s8(load(first), load(second))));
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
