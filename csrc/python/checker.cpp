// The checker's front end: a session in softnpu.checker, and the interpreter's stack.
#include "python/checker.h"

#include <pybind11/stl.h>

#include "check/checker.h"

namespace softnpu::python {
namespace {

namespace py = pybind11;
using check::Place;
using check::Site;

// As in softnpu/checker/program.py.
enum class Owner : uint8_t { framework, library, user, housekeeping };
constexpr int64_t kOwners = 4;

// In the order of check::Kind.
constexpr std::array kKinds{"fact",  "rank",     "float64_cast",   "race", "unrecorded",
                            "reuse", "host_use", "source_changed", "fork", "shortage"};

std::string_view dtype_name(c10::ScalarType dtype) { return c10::getDtypeNames(dtype).first; }

const char* layout_name(c10::Layout layout) {
  constexpr std::array kNames{"strided",    "sparse_coo", "sparse_csr", "mkldnn",
                              "sparse_csc", "sparse_bsr", "sparse_bsc", "jagged"};
  return kNames.at(static_cast<size_t>(layout));
}

py::object enumerator_name(const c10::Type& type, int64_t number) {
  constexpr std::array kFormats{"contiguous_format", "preserve_format", "channels_last",
                                "channels_last_3d"};
  switch (type.kind()) {
    case c10::TypeKind::OptionalType: return enumerator_name(*type.containedType(0), number);
    case c10::TypeKind::ScalarTypeType:
      if (number < 0 || number >= static_cast<int64_t>(c10::ScalarType::Undefined)) break;
      return py::cast(dtype_name(static_cast<c10::ScalarType>(number)));
    case c10::TypeKind::LayoutType: return py::str(layout_name(static_cast<c10::Layout>(number)));
    case c10::TypeKind::MemoryFormatType: return py::str(kFormats.at(number));
    default: break;
  }
  return py::int_(number);
}

const PyCodeObject* code_of(PyFrameObject* frame) {
  PyCodeObject* code = PyFrame_GetCode(frame);
  Py_DECREF(code);  // the frame keeps it
  return code;
}

class PythonFrontend final : public check::Frontend {
 public:
  py::object session;

  check::Location locate(const Site* forward) override {
    check::Location location{.site = forward != nullptr ? *forward : Site(), .is_engine = true};
    // A thread of PyTorch's or ours has no stack, and must not wait for the lock.
    if (PyGILState_GetThisThreadState() != nullptr) in_python([&] { location = walk(forward); });
    return location;
  }

  bool catches_out_of_memory() override {
    bool catches = false;
    in_python([&] { catches = ask("catches_out_of_memory").cast<bool>(); });
    return catches;
  }

  check::Support describe(const c10::FunctionSchema& schema) override {
    check::Support support;
    in_python([&] {
      const py::object answer = ask("describe", schema.name(), schema.overload_name());
      const auto flag = [&](const char* name) { return answer.attr(name).cast<bool>(); };
      support = {flag("has_kernel"), flag("falls_back"), flag("has_facts"), flag("reads_shapes"),
                 answer.attr("arguments").cast<std::vector<std::string>>()};
    });
    return support;
  }

  std::vector<int64_t> judge(const check::Question& question) override {
    std::vector<int64_t> verdicts;
    in_python([&] {
      const py::dict arguments;
      for (size_t i = 0; i < question.arguments.size(); ++i) {
        const c10::Argument& declared = question.schema.arguments()[i];
        arguments[py::str(declared.name())] =
            plain(question.arguments[i], *declared.real_type(), question.is_narrowed);
      }
      verdicts = ask("judge", question.schema.name(), question.schema.overload_name(), arguments,
                     question.is_kernel, question.is_outermost)
                     .cast<std::vector<int64_t>>();
    });
    return verdicts;
  }

  std::exception_ptr report(const check::Finding& finding, int64_t count) override {
    std::exception_ptr refusal;
    in_python([&] {
      py::list earlier;
      for (const check::Action& action : finding.earlier) earlier.append(plain(action));
      const py::object error =
          ask("report", kKinds.at(static_cast<size_t>(finding.kind)), count, plain(finding.action),
              earlier, finding.shortage ? plain(*finding.shortage) : py::int_(finding.number));
      if (error.is_none()) return;
      py::set_error(py::type::of(error), error);
      refusal = std::make_exception_ptr(py::error_already_set());
    });
    return refusal;
  }

  void report_peak(c10::DeviceIndex device, size_t bytes) override {
    in_python([&] { ask("report_peak", static_cast<int>(device), bytes); });
  }

 private:
  // A tensor may be freed while an exception is on its way, and that one must stay.
  template <class Body>
  static void in_python(const Body& body) {
    const py::gil_scoped_acquire lock;
    const py::error_scope under_way;
    try {
      body();
    } catch (py::error_already_set& error) {
      error.matches(PyExc_KeyboardInterrupt) ? PyErr_SetInterrupt()
                                             : error.discard_as_unraisable("softnpu's checker");
    }
  }

  // Between the graphs of a compiled function, Dynamo would take the method for the program's.
  template <class... Arguments>
  py::object ask(const char* method, const Arguments&... arguments) {
    const py::object current = session;
    return call_untraced(current.attr(method), py::make_tuple(arguments...));
  }

  py::object call_untraced(const py::object& function, const py::tuple& arguments) const {
    const py::object tracer = set_tracer_(py::none());
    auto result =
        py::reinterpret_steal<py::object>(PyObject_CallObject(function.ptr(), arguments.ptr()));
    {
      const py::error_scope raised;
      set_tracer_(tracer);
    }
    if (!result) throw py::error_already_set();
    return result;
  }

  // Its number, and whose it is.
  std::pair<uint32_t, Owner> file_of(py::handle name) {
    PyObject* known = PyDict_GetItem(codes_.ptr(), name.ptr());
    if (known == nullptr) {
      const int64_t owner = ask("owner_of", name).cast<int64_t>();
      codes_[name] = (py::len(names_) * kOwners) + owner;
      names_.append(name);
      return file_of(name);
    }
    const int64_t code = PyLong_AsLong(known);
    return {code / kOwners, static_cast<Owner>(code % kOwners)};
  }

  check::Location walk(const Site* forward) {
    check::Location location{.frame = PyEval_GetFrame(), .is_engine = PyEval_GetFrame() == nullptr};
    Site& site = location.site;
    auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (held) {
      auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
      const PyCodeObject* code = code_of(frame);
      const auto [file, owner] = file_of(code->co_filename);
      const auto place = [&] { return Place{file, PyFrame_GetLineNumber(frame)}; };
      if (owner == Owner::user) {
        site.user = place();
        return location;
      }
      location.is_ours |= owner == Owner::housekeeping && frame == location.frame;
      if (owner == Owner::library && site.library.file == 0) site.library = place();
      if (owner == Owner::framework &&
          PyUnicode_CompareWithASCIIString(code->co_name, "run_backward") == 0) {
        location.is_engine |= frame == location.frame;
        if (forward != nullptr) break;
      }
      held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
    }
    if (forward != nullptr) {
      site = {forward->user, site.library.file != 0 ? site.library : forward->library};
    } else if (site.library.file != 0) {
      site = {site.library};
    } else if (PyFrameObject* frame = PyEval_GetFrame()) {
      site = {{file_of(code_of(frame)->co_filename).first, PyFrame_GetLineNumber(frame)}};
    }
    return location;
  }

  py::object plain(Place place) const {
    if (place.file == 0) return py::none();
    return py::make_tuple(names_[place.file], place.line);
  }

  py::object plain(const check::Action& action) const {
    py::object stream = py::none();
    if (action.stream)
      stream = py::make_tuple(static_cast<int>(action.stream->device_index()), action.stream->id());
    return py::make_tuple(plain(action.site.user), plain(action.site.library), action.op, stream,
                          action.writes);
  }

  py::object plain(const check::Shortage& shortage) const {
    py::list largest;
    for (const check::LiveTensor& tensor : shortage.largest) {
      const bool is_known = tensor.dtype != c10::ScalarType::Undefined;
      largest.append(py::make_tuple(plain(tensor.made_by), tensor.bytes,
                                    is_known ? dtype_name(tensor.dtype) : "",
                                    std::vector(tensor.shape.begin(), tensor.shape.end())));
    }
    return py::make_tuple(static_cast<int>(shortage.device), shortage.needed, shortage.limit,
                          shortage.refused, largest);
  }

  // Facts get descriptions, because a Python object would change when a tensor is freed.
  py::object plain(const at::Tensor& tensor, bool is_narrowed) {
    if (!tensor.defined()) return py::none();
    const bool is_float =
        is_narrowed && tensor.is_privateuseone() && tensor.scalar_type() == at::kDouble;
    const bool is_dense = tensor.layout() == at::kStrided && !tensor.is_nested();
    return ask("tensor", tensor.is_nested() ? std::vector<int64_t>() : tensor.sizes().vec(),
               dtype_name(is_float ? at::kFloat : tensor.scalar_type()),
               c10::DeviceTypeName(tensor.device().type(), /*lower_case=*/true),
               tensor.is_nested() ? "nested" : layout_name(tensor.layout()),
               is_dense && tensor.is_contiguous());
  }

  py::object plain(const c10::IValue& value, const c10::Type& type, bool is_narrowed) {
    if (value.isTensor()) return plain(value.toTensor(), is_narrowed);
    if (value.isInt()) return enumerator_name(type, value.toInt());
    if (value.isBool()) return py::bool_(value.toBool());
    if (value.isDouble()) return py::float_(value.toDouble());
    if (value.isString()) return py::str(value.toStringRef());
    if (value.isDevice())
      return py::str(c10::DeviceTypeName(value.toDevice().type(), /*lower_case=*/true));
    if (!value.isList()) return py::none();
    py::list items;
    for (const c10::IValue& item : value.toListRef()) items.append(plain(item, type, is_narrowed));
    return py::tuple(items);
  }

  py::object set_tracer_ = py::module_::import("torch")
                               .attr("_C")
                               .attr("_dynamo")
                               .attr("eval_frame")
                               .attr("set_eval_frame");
  py::dict codes_;
  py::list names_{py::make_tuple(py::none())};
};

}  // namespace

void bind_checker(py::module_& module) {
  module.def("start_checker", [](py::object session, std::string_view chip_name, int64_t memory,
                                 std::optional<int64_t> max_rank) {
    const auto chips = runtime::known_chips();
    const auto chip = std::ranges::find(chips, chip_name, &runtime::Chip::name);
    TORCH_CHECK_VALUE(chip != chips.end(), "Unknown chip ", chip_name);
    static auto* frontend = new PythonFrontend;
    frontend->session = std::move(session);
    check::start(*frontend, {{chip->name, chip->soc_version, memory}, max_rank});
  });
  module.def("stop_checker", check::stop);
  module.def("flush_checker", check::flush);
  module.def("settle_checker", check::settle);
  module.def("allow_refusals", check::allow_refusals);
}

}  // namespace softnpu::python
