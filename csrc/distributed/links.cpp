#include "distributed/links.h"

#include <ATen/ops/empty.h>

#include "distributed/buffers.h"

namespace softnpu::distributed {

// Gloo has no call for this, but does it when a wait times out.
void close_connections(c10d::Backend& gloo) {
  const PlainDispatch plain;
  Tensors nothing{at::empty({1}, at::kByte)};
  for (int tag = Tags::kFirstUnused; tag < Tags::kFirstOfData; ++tag) {
    try {
      gloo.recvAnysource(nothing, tag)->wait(std::chrono::milliseconds(1));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the timeout
    }
  }
}

}  // namespace softnpu::distributed
