// Memory that the graphs of one pool share.
//
// A graph's temporaries take memory only during its replay, and a result that the program owns has
// its own. That leaves the results that the program knows only through weak references.
#pragma once

#include "graph/graph.h"

namespace softnpu::graph {

Origin next_capture(int64_t pool);
void register_result(const std::shared_ptr<Buffer>& buffer);
void forget_dropped_results();

// A tensor over the same memory. If a capture made that memory, then once its owners are gone, a
// later capture in the same pool may use it too. The first call may move it to such a place.
at::Tensor weak_reference(const at::Tensor& tensor);

// What keeps the storage's memory valid: its weak twin if it has one, or else itself.
c10::Storage keeper_of(const c10::Storage& storage);

}  // namespace softnpu::graph
