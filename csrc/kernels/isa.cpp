#include "kernels/isa.h"

#include <c10/util/Exception.h>

#include <cstdlib>
#include <string>

namespace softnpu::kernels {
namespace {

Isa choose_isa() {
  const std::vector<Isa> supported = supported_isas();
  const char* requested = std::getenv("SOFTNPU_ISA");
  if (requested == nullptr || *requested == '\0') return supported.back();

  std::string accepted;
  for (const Isa isa : supported) {
    if (isa_name(isa) == requested) return isa;
    accepted.append(accepted.empty() ? "" : ", ").append(isa_name(isa));
  }
  TORCH_CHECK_VALUE(false, "SOFTNPU_ISA is '", requested,
                    "', but this processor accepts: ", accepted);
}

}  // namespace

std::string_view isa_name(Isa isa) {
  constexpr std::array<std::string_view, 3> kNames{"baseline", "avx2", "avx512"};
  return kNames[static_cast<size_t>(isa)];
}

std::vector<Isa> supported_isas() {
  std::vector<Isa> supported{Isa::baseline};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return supported;
  }
  supported.push_back(Isa::avx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    supported.push_back(Isa::avx512);
  }
#endif
  return supported;
}

Isa active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

bool has_bfloat16_instructions() {
#ifdef __x86_64__
  return active_isa() == Isa::avx512 && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace softnpu::kernels
