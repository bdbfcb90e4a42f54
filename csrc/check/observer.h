// Follows each thread's calls through the dispatcher, as an observer that changes none of them.
//
// The outermost call for which the chip has a kernel is one piece of work. What happens inside it
// here is our way of computing it, and is not looked at.
#pragma once

#include "check/observed_call.h"

namespace softnpu::check {

void observe_calls(bool observe);

// The kernel, or the bookkeeping operator, that this thread is in.
ObservedCall* running_kernel();

// Where the program is.
Location here();
// The same, kept in the call.
const Location& locate(ObservedCall& call);

void report_use_after_fork(const ObservedCall& call);

}  // namespace softnpu::check
