// How PyTorch's device guards, streams, events and autograd engine reach the runtime.
#pragma once

namespace softnpu::runtime {

// Starts the autograd engine. If the device is unused so far, the engine gets no device threads:
// once it has any, it refuses to run in a forked child, which would break CPU-only programs.
// Backward passes on the device must then run with the engine's multithreading off.
void start_autograd_engine();

}  // namespace softnpu::runtime
