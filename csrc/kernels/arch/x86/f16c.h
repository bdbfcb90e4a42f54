// Conversions of one fp16 number, which AVX2 and AVX-512 share.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace softnpu::kernels::SOFTNPU_ISA {

inline constexpr int kToNearestEven = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

inline float from_fp16(uint16_t bits) { return _cvtsh_ss(bits); }
inline uint16_t to_fp16(float value) { return _cvtss_sh(value, kToNearestEven); }

}  // namespace softnpu::kernels::SOFTNPU_ISA
