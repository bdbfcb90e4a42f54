#include "check/region.h"

#include <algorithm>
#include <span>

namespace softnpu::check {
namespace {

using Axis = Region::Axis;
using Axes = c10::SmallVector<Axis, 8>;

constexpr int kSearchSteps = 1 << 12;

// Whether some index on each axis makes the offsets add up to `target`. The strides descend, and
// `reach` is the sum at the highest indices.
bool reaches(std::span<const Axis> axes, int64_t reach, int64_t target, int& steps_left) {
  if (axes.empty()) return target == 0;
  const auto [stride, last] = axes.front();
  const int64_t rest = reach - stride * last;
  for (int64_t index = std::min(last, target / stride);
       index >= 0 && target - index * stride <= rest && --steps_left > 0; --index) {
    if (reaches(axes.subspan(1), rest, target - index * stride, steps_left)) return true;
  }
  return false;
}

int64_t distance(const char* from, const char* to) {
  return reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from);
}

}  // namespace

Region::Region(const c10::TensorImpl& tensor)
    : begin(static_cast<const char*>(tensor.data())),
      extent(static_cast<int64_t>(tensor.itemsize())),
      run(extent) {
  if (tensor.is_non_overlapping_and_dense()) {
    run = extent *= tensor.numel();
    return;
  }
  Axes all;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1 && tensor.stride(d) > 0)
      all.push_back({tensor.stride(d) * run, tensor.size(d) - 1});
  }
  std::ranges::sort(all, {}, &Axis::stride);
  for (const Axis& axis : all) {
    extent += axis.stride * axis.last;
    if (axes.empty() && axis.stride <= run) {
      run = extent;
    } else {
      axes.push_back(axis);
    }
  }
}

bool Region::overlaps(const Region& other) const {
  // Counting this region's bytes up from its first and the other's down from its last, the offsets
  // of a shared byte add up to the distance between those two.
  const int64_t target = distance(begin, other.begin) + other.extent - 1;
  const int64_t reach = extent + other.extent - 2;
  if (target < 0 || target > reach) return false;
  Axes all{{1, run + other.run - 2}};
  for (const Region* region : {this, &other}) {
    for (const Axis& axis : region->axes) {
      auto* same = std::ranges::find(all, axis.stride, &Axis::stride);
      same == all.end() ? all.push_back(axis) : void(same->last += axis.last);
    }
  }
  std::ranges::sort(all, std::greater(), &Axis::stride);
  int steps_left = kSearchSteps;
  return reaches(all, reach, target, steps_left);
}

bool Region::covers(const Region& other) const {
  const int64_t offset = distance(begin, other.begin);
  if (axes.empty()) return offset >= 0 && offset + other.extent <= extent;
  return offset == 0 && run == other.run && axes == other.axes;
}

}  // namespace softnpu::check
