#pragma once

#include <pybind11/pybind11.h>

namespace softnpu::python {

void bind_operators(pybind11::module_& module);

}  // namespace softnpu::python
