// The test of torch's version, which only this folder may use. The oldest torch is 2.7.1.
#pragma once

#include <torch/version.h>

#define SOFTNPU_TORCH_SINCE(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))
