// Declares torch::jit::TensorBackendMetaRegistry.
#pragma once

#include "compat/version.h"

#if SOFTNPU_TORCH_SINCE(2, 9)
#include <torch/csrc/jit/serialization/pickler_helper.h>
#else
#include <torch/csrc/jit/serialization/pickler.h>
#endif
