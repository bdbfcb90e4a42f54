// The machine that softnpu presents, as the environment variables describe it. Each function reads
// them afresh, and throws if one is malformed.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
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

std::span<const Chip> known_chips();
// Of a text such as 128MiB. The error names `setting`.
int64_t size_in_bytes(std::string_view setting, std::string_view text);

Chip chip_from_environment();
std::optional<int64_t> memory_from_environment();
int device_count_from_environment();
Settings settings_from_environment();

}  // namespace softnpu::runtime
