// Follows each thread's calls through the dispatcher, as an observer that changes none of them.
//
// The outermost call for which the chip has a kernel is one piece of work. What happens inside it
// here is our way of computing it, and is not looked at.
#pragma once

#include "check/call.h"

namespace softnpu::check {

void observe_calls(bool observe);

// The kernel, or the bookkeeping operator, that this thread is in.
Call* running_kernel();

// Where the program is.
Location here();
// The same, kept in the call.
const Location& locate(Call& call);

void report_use_after_fork(const Call& call);

}  // namespace softnpu::check
