#pragma once

#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>

namespace softnpu::python {

// Runs a body hidden from Dynamo, which between the graphs of a compiled function would take our
// Python for the program's own. It needs the interpreter's lock.
class Untraced {
 public:
  template <class Body>
  auto operator()(const Body& body) const {
    const pybind11::object tracer = set_tracer_(pybind11::none());
    const auto restore = c10::make_scope_exit(
        [&] { Py_XDECREF(PyObject_CallOneArg(set_tracer_.ptr(), tracer.ptr())); });
    return body();
  }

 private:
  pybind11::object set_tracer_ = pybind11::module_::import("torch._C")
                                     .attr("_dynamo")
                                     .attr("eval_frame")
                                     .attr("set_eval_frame");
};

}  // namespace softnpu::python
