// How npu_grouped_matmul's lists of tensors divide into one product for each group. Each list has a
// tensor for each group, or one tensor that is cut.
#pragma once

#include "kernels/threads.h"
#include "ops/define/arguments.h"

namespace softnpu::ops {

class Grouping {
 public:
  using Tensors = std::vector<Tensor>;
  using Shape = std::vector<c10::SymInt>;

  // Checks shapes and reads no data. The operands are `x` and `weight` with int4 unpacked.
  Grouping(const Arguments& args, Tensors x, Tensors weights);

  int64_t groups() const { return groups_; }
  bool cuts_depth() const { return cuts_depth_; }
  int64_t result_count() const { return joins_results_ ? 1 : groups_; }

  // Reads group_list, unless that is a fake tensor. Call it before any of the following.
  void read_ranges(const Arguments& args);

  std::vector<Shape> result_shapes() const;

  // Each takes tensors shaped like those that it names, and gives a matrix for each group.
  Tensors cut_inputs(const Tensors& like_x) const;
  Tensors cut_weights(const Tensors& like_weights) const;
  Tensors cut_results(const Tensors& like_results) const;

  // These clear what belongs to no group.
  void clear_rest_of_inputs(const Tensors& like_x) const;
  void clear_rest_of_weights(const Tensors& like_weights) const;
  void clear_rest_of_results(const Tensors& like_results) const;

 private:
  void read_list(const Arguments& args, int64_t length);
  void read_pairs(const Tensor& list, int64_t length);
  void append(int64_t size);
  Tensors cut(const Tensor& whole, int64_t dim) const;
  void clear_rest(const Tensor& whole, int64_t dim) const;
  int64_t cut_dim() const { return cuts_depth_ ? 1 : 0; }

  Tensors x_;
  Tensors weights_;
  int64_t groups_ = 0;
  bool has_list_ = false;
  bool joins_results_ = false;
  bool cuts_depth_ = false;
  bool cuts_input_ = false;
  bool cuts_weight_ = false;            // only along the depth
  std::vector<kernels::Range> ranges_;  // of each group, along the rows or the depth
  int64_t covered_ = 0;                 // where the last of them ends
};

// Each matrix of each stack, and each matrix that comes by itself.
std::vector<Tensor> unstacked(const std::vector<Tensor>& tensors);

}  // namespace softnpu::ops
