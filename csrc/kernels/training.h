// The two ends of a training step: the loss, and the update of the parameters.
#pragma once

#include "kernels/matrix.h"

namespace softnpu::kernels {

struct Labels {
  static constexpr int64_t kIgnored = -1;

  const int64_t* classes;  // of each row: a column, or kIgnored
  const float* weights;    // of each column; null for all ones
  float smoothing;

  float weight_of(int64_t column) const { return weights != nullptr ? weights[column] : 1; }
};

// The matrices have one shape and dtype, and dense rows of at least one element.
struct CrossEntropy {
  Labels labels;
  Matrix logits;
  Matrix log_prob;
  float* losses;  // of each row, weighted
};
SOFTNPU_KERNEL(cross_entropy, CrossEntropy);

struct CrossEntropyBackward {
  Labels labels;
  Matrix log_prob;
  const float* grad_losses;  // of each row
  Matrix grad_logits;
};
SOFTNPU_KERNEL(cross_entropy_backward, CrossEntropyBackward);

// Every variant of Adam is a choice of these:
//   g = ±grad + l2 * param
//   mean += (1 - beta1) * (g - mean)
//   square += (1 - beta2) * (g * g - square)
//   param = shrink * param - step_size * mean / (root_scale * sqrt(square) + epsilon)
struct AdamRule {
  double beta1;
  double beta2;
  double step_size;
  double root_scale;
  double epsilon;
  double shrink;
  double l2;
  bool maximizes;
  bool looks_ahead;  // Nesterov's momentum: the step uses the mean as if g were to come again
};

// Runs on the calling thread. The operands are dense single rows of one length and dtype.
struct AdamUpdate {
  AdamRule rule;
  Matrix grad;
  Matrix param;
  Matrix mean;
  Matrix square;
  Matrix peak;  // optional: the largest square so far, which the step then uses (AMSGrad)
};
SOFTNPU_KERNEL(adam_update, AdamUpdate);

}  // namespace softnpu::kernels
