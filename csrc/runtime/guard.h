// How PyTorch's device guards, streams, events and autograd engine reach the runtime.
#pragma once

#include <c10/core/Device.h>

namespace softnpu::runtime {

// Collectives are the only work that outlasts its call. csrc/distributed/ sets this as it loads.
inline void (*wait_for_communication)(c10::DeviceIndex device) = nullptr;

// Starts the autograd engine. If the device is unused so far, the engine gets no device threads:
// once it has any, it refuses to run in a forked child, which would break CPU-only programs.
// Backward passes on the device must then run with the engine's multithreading off.
void start_autograd_engine();

}  // namespace softnpu::runtime
