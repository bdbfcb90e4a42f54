// pybind11 keeps a table of bound types. ProcessGroupHCCL derives from a type in torch's table.
#pragma once

namespace softnpu::python {

// Call it before binding anything. Raises ImportError if torch's pybind11 does not suit ours.
void share_types_with_torch();

}  // namespace softnpu::python
