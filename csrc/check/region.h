// The bytes that a tensor covers, and whether two tensors share any.
#pragma once

#include <c10/core/TensorImpl.h>

namespace softnpu::check {

struct Region {
  struct Axis {
    int64_t stride;  // in bytes
    int64_t last;    // the highest index
    bool operator==(const Axis&) const = default;
  };

  // Of a dense tensor with at least one element.
  explicit Region(const c10::TensorImpl& tensor);
  Region(const void* data, int64_t bytes)
      : begin(static_cast<const char*>(data)), extent(bytes), run(bytes) {}

  // Exact, also for interleaved views; false in the rare case that takes too long to decide.
  bool overlaps(const Region& other) const;
  // False if unsure.
  bool covers(const Region& other) const;

  const char* begin;
  int64_t extent;                  // from the first byte to the last
  int64_t run;                     // bytes without a gap
  c10::SmallVector<Axis, 2> axes;  // along which runs repeat
};

}  // namespace softnpu::check
