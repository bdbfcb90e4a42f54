// Blocking collectives on flat, contiguous CPU tensors, in terms of a Gloo group.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace softnpu::distributed {

using Tensors = std::vector<at::Tensor>;

struct Reduction {
  // Refuses an operation that the tensors' dtypes do not have.
  Reduction(const c10d::ReduceOp& reduce_op, at::TensorList tensors);

  c10d::ReduceOp::RedOpType op;
  std::optional<double> factor;  // of PREMUL_SUM, whose `op` is SUM
};

class Collectives {
 public:
  // The tag of exchange(). The program's own messages have the tags above it.
  static constexpr int kTag = 0;

  Collectives(c10::intrusive_ptr<c10d::Backend> gloo, std::chrono::milliseconds timeout)
      : gloo_(std::move(gloo)), timeout_(timeout) {}

  // Sends sent[r] to each rank r and fills received[r] from it, straight from and into those
  // tensors. An undefined or empty tensor means no message.
  void exchange(at::TensorList received, at::TensorList sent) const;

  void all_gather(at::TensorList outputs, const at::Tensor& input) const;
  void reduce_scatter(const at::Tensor& output, Tensors inputs, const Reduction& reduction) const;
  void all_reduce(const at::Tensor& tensor, const Reduction& reduction) const;
  void broadcast(const at::Tensor& tensor, int64_t root) const;
  void barrier() const;

  // One part of `tensor` for each rank, as equal as they can be.
  Tensors shares(const at::Tensor& tensor) const { return tensor.tensor_split(size()); }
  // A list for exchange() that involves a single rank.
  Tensors only(int64_t rank, const at::Tensor& tensor) const;

  int rank() const { return gloo_->getRank(); }
  int size() const { return gloo_->getSize(); }

 private:
  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::chrono::milliseconds timeout_;
};

}  // namespace softnpu::distributed
