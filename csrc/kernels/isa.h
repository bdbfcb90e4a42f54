// Chooses among the builds of a kernel. Each file in simd/ is compiled once per instruction set,
// into a namespace of that name.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace softnpu::kernels {

enum class Isa : uint8_t { baseline, avx2, avx512 };

std::string_view isa_name(Isa isa);

// What this build can run on this processor, narrowest first.
std::vector<Isa> supported_isas();

// The widest supported set, or the one that SOFTNPU_ISA names. Throws if that cannot run here.
Isa active_isa();

// Whether the processor multiplies bfloat16 itself, and SOFTNPU_ISA has not ruled that out.
bool has_bfloat16_instructions();

// An object and not a function, so that argument-dependent lookup never finds it from inside one
// of the builds: there, the plain name means that build's own function.
template <class Arguments>
struct Kernel {
  std::array<void (*)(const Arguments&), 3> builds;

  void operator()(const Arguments& arguments) const {
    builds[static_cast<size_t>(active_isa())](arguments);
  }
};

}  // namespace softnpu::kernels

#define SOFTNPU_DECLARE_BUILD(isa, name, Arguments) \
  namespace isa {                                   \
  void name(const Arguments&);                      \
  }

// Declares `name(const Arguments&)`, which runs the build for the active instruction set.
#ifdef __x86_64__
#define SOFTNPU_KERNEL(name, Arguments)            \
  SOFTNPU_DECLARE_BUILD(baseline, name, Arguments) \
  SOFTNPU_DECLARE_BUILD(avx2, name, Arguments)     \
  SOFTNPU_DECLARE_BUILD(avx512, name, Arguments)   \
  inline constexpr Kernel<Arguments> name {        \
    {                                              \
      baseline::name, avx2::name, avx512::name     \
    }                                              \
  }
#else
#define SOFTNPU_KERNEL(name, Arguments)            \
  SOFTNPU_DECLARE_BUILD(baseline, name, Arguments) \
  inline constexpr Kernel<Arguments> name {        \
    {                                              \
      baseline::name                               \
    }                                              \
  }
#endif
