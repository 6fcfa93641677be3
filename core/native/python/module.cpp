// arena_core._native. Its Python interface is described in arena_core/_native.pyi.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "objects.h"

namespace nb = nanobind;

namespace arena {
namespace {

void translate(const std::exception_ptr& thrown, void*) {
  const auto raise = [](const char* name, const std::exception& error) {
    PyErr_SetString(nb::getattr(nb::module_::import_("arena_core.errors"), name).ptr(),
                    error.what());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const ScopeError& error) {
    raise("ScopeError", error);
  } catch (const CaptureError& error) {
    raise("CaptureError", error);
  } catch (const UseAfterFreeError& error) {
    raise("UseAfterFreeError", error);
  }
}

void bind_host(nb::module_& module) {
  module.def("acquire_host_stream", HostStream::acquire)
      .def("recycle_host_stream", HostStream::recycle)
      .def("host_work_submitted", [](Stream stream) { ++HostStream::of(stream).submitted; })
      .def("host_work_completed", [](Stream stream) { ++HostStream::of(stream).completed; })
      .def(
          "fill_words",
          [](u64 begin, u64 end, u32 word) {
            fill_words({begin, end}, word);
          },
          Unlocked());
}

// An object whose __dlpack__ describes C-ordered memory and keeps `owner` alive.
nb::object dlpack_source(nb::handle owner, u64 address, const std::vector<size_t>& shape, u8 code,
                         u8 bits, int device_type, int device_id, bool writable) {
  const auto make = [&](auto* kind) -> nb::object {
    return std::remove_pointer_t<decltype(kind)>(reinterpret_cast<void*>(address), shape.size(),
                                                 shape.data(), owner, nullptr, {code, bits, 1},
                                                 device_type, device_id)
        .cast(nb::rv_policy::reference);
  };
  return writable ? make(static_cast<nb::ndarray<nb::array_api>*>(nullptr))
                  : make(static_cast<nb::ndarray<nb::array_api, nb::ro>*>(nullptr));
}

}  // namespace

PyTypeObject* add_type(nb::module_& module, const char* name, PyType_Spec spec) {
  PyObject* type = PyType_FromSpec(&spec);
  if (!type) throw nb::python_error();
  module.attr(name) = nb::handle(type);
  return reinterpret_cast<PyTypeObject*>(type);
}

}  // namespace arena

NB_MODULE(_native, module) {
  using namespace arena;
  nb::set_leak_warnings(false);  // an arena that a framework allocates from is never destroyed
  nb::register_exception_translator(translate);
  bind_growth(module);
  bind_heap(module);
  bind_allocator(module);
  bind_storage(module);
  bind_host(module);
  bind_trace_text(module);
  bind_faults(module);
  bind_interrupts(module);
  bind_termination(module);
  bind_numpy_hook(module);
  bind_torch_hook(module);
  bind_torch_cpu_hook(module);
  bind_torch_watch(module);
  module.def("dlpack_source", dlpack_source);
  nb::class_<Sites>(module, "Sites")
      .def(nb::init<Sites::Prefixes, Sites::Prefixes, Sites::Prefixes>())
      .def("here", &Sites::here)
      .def_static("lend", &Sites::lend)
      .def("frames", &Sites::frames)
      .def("library_frame", &Sites::library_frame);
}
