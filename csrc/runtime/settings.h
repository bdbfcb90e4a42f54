// The machine that softnpu presents, as the environment variables describe it. Each function reads
// them afresh, and throws if one is malformed.
#pragma once

#include <cstdint>
#include <string_view>

namespace softnpu::runtime {

inline constexpr int kMaxDevices = 16;

struct Chip {
  std::string_view name;
  int soc_version;
  int64_t memory_bytes;
};

struct Settings {
  Chip chip;
  int device_count;
  int64_t capacity_bytes;  // of each device
};

Chip chip_from_environment();
int device_count_from_environment();
Settings settings_from_environment();

}  // namespace softnpu::runtime
