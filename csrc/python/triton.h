#pragma once

#include <pybind11/pybind11.h>

namespace softnpu::python {

void bind_triton(pybind11::module_& module);

}  // namespace softnpu::python
