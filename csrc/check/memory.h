// Keeps the ledger, and reports when the tensors outgrow a device.
#pragma once

#include "check/observed_call.h"

namespace softnpu::check {

// False if the program is to get the out-of-memory error, which is then reported as well.
bool may_allocate(c10::DeviceIndex device, size_t bytes);

// Counts the blocks that the call has made and that are still there.
void count_new_blocks(const ObservedCall& call, Values results);

// Counts the tensors that are older than the checker, and begins new peaks.
void open_ledger();

}  // namespace softnpu::check
