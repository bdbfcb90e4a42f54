// What Ascend's RMS norms and layer norms share. The weight's shape says which of the input's last
// dimensions are normalised together.
#pragma once

#include "ops/define/arguments.h"

namespace softnpu::ops {

// Checks both tensors, and that the input's shape ends in gamma's.
void expect_normalizable(std::string_view name, const Tensor& input, const Tensor& gamma);

// A floating-point tensor of gamma's shape, if it is given.
Tensor read_like_gamma(const Arguments& args, std::string_view name);

// The same with one element for each row of `input`, in any shape.
Tensor read_statistic(const Arguments& args, std::string_view name, const Tensor& input);

// Contiguous, and of the same dtype unless one is given.
Tensor empty_shaped_like(const Tensor& model, std::optional<at::ScalarType> dtype = {});

// In both structs the tensors have been checked, may be fake, and may differ in dtype.
struct Norm {
  bool centres = false;
  Tensor input;
  Tensor residual;  // optional, with `sum`
  Tensor gamma;
  Tensor beta;  // optional
  double epsilon = 0;
  // Contiguous, and written to.
  Tensor out;
  Tensor sum;
};

// fp32, with the normalised dimensions kept as 1. There is a mean only if the norm centres.
struct Statistics {
  Tensor mean;
  Tensor rstd;
};

Statistics normalize(const Norm& norm);

// From the arguments x1, x2, gamma, epsilon and perhaps beta. The caller adds `out` and `sum`.
Norm read_add_rms_norm(const Arguments& args);

struct NormBackward {
  bool centres = false;
  Tensor input;
  Tensor gamma;
  Tensor rstd;
  Tensor grad_out;
  Tensor grad_bypass;  // optional: added to the input's gradient
};

// The input's has its dtype, and the others are fp32. Beta has one only if the norm centres.
struct NormGradients {
  Tensor input;
  Tensor gamma;
  Tensor beta;
};

NormGradients differentiate(const NormBackward& norm);

}  // namespace softnpu::ops
