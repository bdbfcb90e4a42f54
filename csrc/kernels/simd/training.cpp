// These kernels are bound by memory, so they read and write each dtype where it lies.
#include "kernels/training.h"

#include <cmath>
#include <numeric>

#include "kernels/simd/math.h"
#include "kernels/simd/row_blocks.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

template <class Lanes>
SOFTNPU_INLINE inline Vec load_weights(const Labels& labels, int64_t column, Lanes lanes) {
  return labels.weights != nullptr ? load_vec(labels.weights + column, lanes) : splat(1.F);
}

// Writes the row's log-probabilities, and returns its loss.
template <class T>
float row_loss(const Labels labels, int64_t label, const T* x, T* log_prob, int64_t width) {
  const float maximum = max_of(x, width);
  const auto shifted = [=](int64_t i, auto lanes)
                           SOFTNPU_INLINE { return load_vec(x + i, lanes) - maximum; };
  const float log_sum = std::log(sum_over(width, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
    // While the exponentials keep the core busy, the lines to be written arrive.
    __builtin_prefetch(log_prob + i, /*rw=*/1, /*locality=*/2);
    return exp(shifted(i, lanes));
  }));
  for_each_vector(width, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
    store_vec(log_prob + i, shifted(i, lanes) - log_sum, lanes);
  });

  if (label == Labels::kIgnored) return 0;
  const float sharp =
      (log_sum - (static_cast<float>(x[label]) - maximum)) * labels.weight_of(label);
  if (labels.smoothing == 0) return sharp;
  const float spread = sum_over(width, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
    return (log_sum - shifted(i, lanes)) * load_weights(labels, i, lanes);
  });
  return (1 - labels.smoothing) * sharp + labels.smoothing * spread / static_cast<float>(width);
}

// The loss is -sum(share * log_prob), so its gradient is prob * sum(share) - share. Each column's
// share is `spread` times its weight, and the label's is larger by `sharp`.
template <class T>
void row_gradient(const CrossEntropyBackward& call, int64_t row, float total_weight) {
  const Labels labels = call.labels;
  const int64_t width = call.log_prob.cols;
  const int64_t label = labels.classes[row];
  const T* log_prob = call.log_prob.at<T>(row);
  T* grad = call.grad_logits.at<T>(row);
  if (label == Labels::kIgnored) return std::fill(grad, grad + width, T(0.F));

  const float sharp = call.grad_losses[row] * (1 - labels.smoothing) * labels.weight_of(label);
  const float spread = call.grad_losses[row] * labels.smoothing / static_cast<float>(width);
  const float total = sharp + spread * total_weight;
  for_each_vector(width, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
    const Vec prob = exp(load_vec(log_prob + i, lanes));
    store_vec(grad + i, prob * total - spread * load_weights(labels, i, lanes), lanes);
  });
  // Through prob - 1, which keeps its precision when the prediction is nearly certain.
  grad[label] = std::expm1(static_cast<float>(log_prob[label])) * total +
                spread * (total_weight - labels.weight_of(label));
}

template <class T>
void update(const AdamUpdate& call) {
  const AdamRule rule = call.rule;
  const Vec sign = splat(rule.maximizes ? -1 : 1);
  const Vec l2 = splat(rule.l2);
  const Vec beta1 = splat(rule.beta1);
  const Vec beta2 = splat(rule.beta2);
  const Vec rest1 = splat(1 - rule.beta1);
  const Vec rest2 = splat(1 - rule.beta2);
  const Vec step_size = splat(rule.step_size);
  const Vec root_scale = splat(rule.root_scale);
  const Vec epsilon = splat(rule.epsilon);
  const Vec shrink = splat(rule.shrink);
  const T* grads = call.grad.at<T>(0);
  T* params = call.param.at<T>(0);
  T* means = call.mean.at<T>(0);
  T* squares = call.square.at<T>(0);
  T* peaks = static_cast<T*>(call.peak.data);

  for_each_vector(call.param.cols, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
    const Vec param = load_vec(params + i, lanes);
    Vec g = load_vec(grads + i, lanes) * sign;
    if (rule.l2 != 0) g = fmadd(param, l2, g);
    Vec mean = fmadd(load_vec(means + i, lanes), beta1, rest1 * g);
    Vec square = fmadd(load_vec(squares + i, lanes), beta2, rest2 * g * g);
    store_vec(means + i, mean, lanes);
    store_vec(squares + i, square, lanes);
    if (rule.looks_ahead) mean = fmadd(mean, beta1, rest1 * g);
    if (peaks != nullptr) {
      square = maximum(square, load_vec(peaks + i, lanes));
      store_vec(peaks + i, square, lanes);
    }
    const Vec step = step_size * mean / fmadd(sqrt(square), root_scale, epsilon);
    store_vec(params + i, param * shrink - step, lanes);
  });
}

}  // namespace

void cross_entropy(const CrossEntropy& call) {
  const int64_t width = call.logits.cols;
  parallel_for(call.logits.rows, ceil_div(kRowGrain, width), [&](Range rows) {
    with_type(call.logits.dtype, [&]<class T>() {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        call.losses[row] = row_loss(call.labels, call.labels.classes[row], call.logits.at<T>(row),
                                    call.log_prob.at<T>(row), width);
      }
    });
  });
}

void cross_entropy_backward(const CrossEntropyBackward& call) {
  const int64_t width = call.log_prob.cols;
  const float* weights = call.labels.weights;
  const auto total_weight =
      static_cast<float>(weights != nullptr ? std::accumulate(weights, weights + width, 0.)
                                            : static_cast<double>(width));
  parallel_for(call.log_prob.rows, ceil_div(kRowGrain, width), [&](Range rows) {
    with_type(call.log_prob.dtype, [&]<class T>() {
      for (int64_t row = rows.begin; row < rows.end; ++row)
        row_gradient<T>(call, row, total_weight);
    });
  });
}

void adam_update(const AdamUpdate& call) {
  with_type(call.param.dtype, [&]<class T>() { update<T>(call); });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
