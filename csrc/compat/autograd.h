// Autograd's nodes, and the pointer that owns one.
#pragma once

#include "compat/version.h"

#if SOFTNPU_TORCH_SINCE(2, 13)
#include <torch/csrc/autograd/node.h>
#else
#include <torch/csrc/autograd/function.h>
#endif

namespace softnpu::compat {

#if SOFTNPU_TORCH_SINCE(2, 13)
template <class Node>
using NodePtr = c10::intrusive_ptr<Node>;

template <class Node, class... Arguments>
NodePtr<Node> make_node(Arguments&&... arguments) {
  return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
}
#else
template <class Node>
using NodePtr = std::shared_ptr<Node>;

// `deleteNode` frees a long chain of nodes without recursion.
template <class Node, class... Arguments>
NodePtr<Node> make_node(Arguments&&... arguments) {
  return {new Node(std::forward<Arguments>(arguments)...), torch::autograd::deleteNode};
}
#endif

}  // namespace softnpu::compat
