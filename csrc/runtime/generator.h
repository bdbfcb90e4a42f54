// Random numbers. As on the chip, a generator's whole state is a seed and an offset, 16 bytes, and
// each random operator advances the offset.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace softnpu::runtime {

struct GeneratorState {
  uint64_t seed = c10::default_rng_seed_val;
  uint64_t offset = 0;

  // 64 well-mixed bits that stand for both.
  uint64_t key() const;
};

// For any index below kMaxDevices, so that seeding needs no initialisation.
const at::Generator& default_generator(c10::DeviceIndex device);
at::Generator new_generator(c10::DeviceIndex device);

// Advances the device's default generator, and returns its state before that.
GeneratorState advance_default_generator(c10::DeviceIndex device);

// Advances `generator`, or the device's default one, and returns a CPU generator that holds the
// numbers for one operator. It is valid until this thread's next call.
at::Generator host_generator_for_draw(const std::optional<at::Generator>& generator,
                                      c10::DeviceIndex device);

}  // namespace softnpu::runtime
