#include "python/shared_types.h"

#include <pybind11/pybind11.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace softnpu::python {

void share_types_with_torch() {
  namespace py = pybind11;
  py::module_::import("torch.distributed");  // binds the base classes
#if PYBIND11_VERSION_MAJOR < 3
  // The table's name holds GCC's version, although the layout is the same for all. PyPI's torch,
  // conda-forge's and this module each come from another GCC.
  const py::str name =
      py::str(
          "__pybind11_internals_v{0}{1._PYBIND11_COMPILER_TYPE}{1._PYBIND11_STDLIB}"
          "{1._PYBIND11_BUILD_ABI}__")
          .format(PYBIND11_INTERNALS_VERSION, py::module_::import("torch._C"));
  const py::dict tables = py::detail::get_python_state_dict();
  if (tables.contains(name))
    py::detail::get_internals_pp() = py::detail::get_internals_pp_from_capsule(tables[name]);
#endif
  if (py::detail::get_type_info(typeid(c10d::Backend)) == nullptr) {
    throw py::import_error(
        "softnpu's backend was compiled with pybind11 " C10_STRINGIZE(PYBIND11_VERSION_MAJOR) "."
        C10_STRINGIZE(PYBIND11_VERSION_MINOR) ", and this torch with another");
  }
}

}  // namespace softnpu::python
