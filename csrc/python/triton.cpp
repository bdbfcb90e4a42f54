// Reads a program in the form that softnpu/_backend/triton/assembly.py gives it.
#include "python/triton.h"

#include <pybind11/stl.h>

#include "triton/launch.h"
#include "triton/memory.h"

namespace softnpu::python {
namespace {

namespace py = pybind11;

triton::Instruction read_instruction(const py::list& fields) {
  const auto read_register = [](py::handle pair) {
    const auto [offset, size] = pair.cast<std::pair<int64_t, int64_t>>();
    return triton::Register{offset, size};
  };
  const auto place = fields[6].cast<std::string>();
  triton::Instruction instruction{
      .run = triton::operation_named(fields[0].cast<std::string>(), place),
      .type = triton::type_named(fields[1].cast<std::string>()),
      .result = read_register(fields[2]),
      .numbers = fields[4].cast<std::vector<int64_t>>(),
      .text = fields[5].cast<std::string>(),
      .place = place};
  for (const py::handle operand : fields[3]) instruction.operands.push_back(read_register(operand));
  return instruction;
}

int64_t load_program(const py::dict& source) {
  triton::Program program{.name = source["name"].cast<std::string>(),
                          .lanes = source["lanes"].cast<int64_t>(),
                          .is_ordered = source["is_ordered"].cast<bool>()};
  for (const py::handle parameter : source["parameters"]) {
    program.parameters.push_back({.name = parameter["name"].cast<std::string>(),
                                  .offset = parameter["offset"].cast<int64_t>(),
                                  .element_bytes = parameter["element_bytes"].cast<int64_t>(),
                                  .is_written = parameter["is_written"].cast<bool>()});
  }
  for (const py::handle fields : source["instructions"])
    program.instructions.push_back(read_instruction(fields.cast<py::list>()));
  return triton::load_program(std::move(program));
}

}  // namespace

void bind_triton(py::module_& module) {
  module.def("load_triton_program", load_program);
  module.attr("TRITON_ADDRESS_BITS") = triton::kAddressBits;
}

}  // namespace softnpu::python
