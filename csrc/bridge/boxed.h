// The route of every operator that has a CPU kernel and no kernel of ours.
#pragma once

namespace softnpu::bridge {

// Call it after our own kernels are registered.
void register_bridge();

}  // namespace softnpu::bridge
