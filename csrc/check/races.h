// Who has used each block of device memory, and which new use would race with that.
#pragma once

#include <deque>

#include "check/finding.h"
#include "check/region.h"
#include "check/timeline.h"

namespace softnpu::check {

struct Access {
  Action action;
  Region region;
  bool is_partial = false;  // the data decide which part of the region, as with an index
  Moment moment{};
};

class Races {
 public:
  // A block that was freed while a stream other than its own could still be using it.
  struct Orphan {
    Lane home;
    size_t bytes;
    Tick freed_at;
    Action last_use;
    Moment moment;
    Site freed_by;
  };

  explicit Races(Timeline& timeline) : timeline_(timeline) {}

  // The chip's allocator gives the block's memory out again on that action's stream, without any
  // wait. If the action writes, it fills the block: now, since a hook may use a kernel's result
  // before its call returns.
  void allocated(const void* block, size_t bytes, const Action& action);
  // The block that a kernel has filled is one of its results, and no scratch of ours.
  std::optional<Finding> returned(const void* block);
  void keep_for(const void* block, c10::Stream stream);
  // The caller says who freed the orphan, and hands it back.
  std::optional<Orphan> freed(const void* block);
  void add(const Orphan& orphan);
  void clear() { histories_.clear(); }

  std::optional<Finding> access(const void* block, Access access);

 private:
  struct History {
    std::optional<Lane> home;  // unknown if the block is older than the checker, or a graph's
    size_t bytes = 0;
    Tick allocated_at = 0;
    bool is_unused = true;
    c10::SmallVector<Lane, 2> kept_for;
    std::vector<Access> accesses;  // those that a later one may yet race with, oldest first
  };

  std::optional<Finding> find_reuse(const History& history, const Access& access);

  Timeline& timeline_;
  std::unordered_map<const void*, History> histories_;
  std::deque<Orphan> orphans_;
};

}  // namespace softnpu::check
