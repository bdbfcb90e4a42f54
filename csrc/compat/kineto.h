// Kineto, the library under torch.profiler.
#pragma once

// Its headers expect the settings of PyTorch's own build.
#define KINETO_NAMESPACE libkineto
#define FMT_HEADER_ONLY

#include <kineto/libkineto.h>
#include <kineto/output_base.h>

#include "compat/version.h"

namespace softnpu::compat {

inline libkineto::ResourceInfo stream_track(int64_t device, int64_t stream,
                                            const std::string& name) {
#if SOFTNPU_TORCH_SINCE(2, 13)
  return {.id = stream, .sortIndex = stream, .deviceId = device, .name = name};
#else
  return {device, stream, stream, name};
#endif
}

}  // namespace softnpu::compat
