// A call's arguments, as the checker's rules see them: softnpu/checker/calls.py.
#pragma once

#include <pybind11/pybind11.h>

#include "check/frontend.h"

namespace softnpu::python {

// By name. Tensors are only described, since a Python object would change when one is freed.
pybind11::dict described_arguments(const check::Question& question, pybind11::handle tensor_class);

}  // namespace softnpu::python
