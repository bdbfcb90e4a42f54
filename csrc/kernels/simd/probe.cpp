#include "kernels/probe.h"

#include <limits>

#include "kernels/simd/shuffles.h"
#include "kernels/simd/tile.h"

namespace softnpu::kernels::SOFTNPU_ISA {

void probe_peak(const PeakProbe& probe) {
  constexpr int64_t kChains = kTileRows * kTileVectors;
  const int64_t threads = threads_for(std::numeric_limits<int64_t>::max(), 1);
  parallel_for(threads, 1, [&](Range /*share*/) {
    // Volatile at both ends, so that the compiler can neither fold the loop nor drop it.
    volatile float opaque = 0.5F;
    const Vec half = splat(opaque);
    std::array<Vec, kChains> chains;
    unroll<kChains>([&](int64_t i) SOFTNPU_INLINE { chains[i] = splat(opaque); });
    for (int64_t round = 0; round < probe.rounds; ++round) {
      unroll<kChains>([&](int64_t i) SOFTNPU_INLINE { chains[i] = extend_chain(chains[i], half); });
    }
    unroll<kChains>([&](int64_t i) SOFTNPU_INLINE { opaque = sum_lanes(chains[i]); });
  });
  *probe.operations = 2 * kLanes * kChains * probe.rounds * threads;
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
