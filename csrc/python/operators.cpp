// What the operators declare, for fake tensors, the manual's tables and the tests.
#include "python/operators.h"

#include <pybind11/stl.h>

#include "ops/define/operator.h"

namespace softnpu::python {
namespace {

namespace py = pybind11;
using py::literals::operator""_a;

py::dict describe_operators() {
  py::dict operators;
  for (const auto& [name, file, definition] : ops::declared_operators()) {
    operators[py::str(name)] = py::dict("file"_a = file, "notes"_a = definition.notes,
                                        "host_tensors"_a = definition.host_tensors);
  }
  return operators;
}

py::dict describe_effects() {
  py::dict operators;
  for (const auto& [name, effects] : core::declared_effects()) {
    operators[py::str(name)] =
        py::dict("hidden_writes"_a = effects.hidden_writes, "partial"_a = effects.partial,
                 "shape_only"_a = effects.shape_only, "updatable"_a = effects.updatable);
  }
  return operators;
}

}  // namespace

void bind_operators(py::module_& module) {
  module.def("declared_operators", describe_operators);
  module.def("declared_effects", describe_effects);
}

}  // namespace softnpu::python
