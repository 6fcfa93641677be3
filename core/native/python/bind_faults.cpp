// The fault handler, for Python.
#include <nanobind/stl/string.h>

#include "crashes.h"
#include "faults/faults.h"
#include "objects.h"

namespace nb = nanobind;

namespace arena {

void bind_faults(nb::module_& module) {
  module
      .def("name_range",
           [](u64 begin, u64 end, std::string sentence) {
             return name_range({begin, end}, std::move(sentence));
           })
      .def("forget_range", forget_range)
      .def("report_crashes", report_crashes);
}

}  // namespace arena
