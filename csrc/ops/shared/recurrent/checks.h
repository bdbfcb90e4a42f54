// Argument checks for recurrent layers and cells.
#pragma once

#include "ops/shared/recurrent/layer.h"

namespace softnpu::ops {

// Checks the devices, dtypes and shapes of one layer. The layer's sequence is 2-D, and its offsets
// and dtypes are set.
void check_layer(const char* op, const Layer& layer);

// The row at which each step of a packed sequence starts, and then the number of rows.
std::vector<int64_t> checked_offsets(const char* op, const at::Tensor& batch_sizes, int64_t rows);

}  // namespace softnpu::ops
