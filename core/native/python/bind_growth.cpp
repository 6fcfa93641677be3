// Growth, and a census of Python's objects, for arena_client.runtime.leaks.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <unordered_set>

#include "objects.h"

namespace nb = nanobind;

namespace arena {
namespace {

// Makes the records of arena_core.climbs from `items`. `fields` gives one item's arguments.
template <class Item, class Fields>
nb::list records(const char* name, const std::vector<Item>& items, Fields fields) {
  nb::list made;
  if (items.empty()) return made;
  const auto type = python_class("arena_core.climbs", name);
  for (const Item& item : items) made.append(type(*fields(item)));
  return made;
}

nb::list describe(const std::vector<Climb>& climbs) {
  return records("Climb", climbs, [](const Climb& each) {
    const nb::object touched =
        each.touched == Touched::kUnknown ? nb::none() : nb::cast(each.touched == Touched::kYes);
    return nb::make_tuple(each.site, each.ended, each.bytes, each.rises, each.began, each.peaked,
                          each.steps, each.allocated_meanwhile, each.allocated_afterwards,
                          each.largest_afterwards, touched);
  });
}

struct Census {
  std::vector<PyTypeObject*> types;
  std::unordered_set<PyObject*> seen;
  std::vector<PyObject*> found, containers;

  void add_if_wanted(PyObject* object) {
    for (PyTypeObject* type : types) {
      if (PyObject_TypeCheck(object, type) && seen.insert(object).second) found.push_back(object);
    }
  }

  static int visit(PyObject* object, void* context) {
    Census& self = *static_cast<Census*>(context);
    // The collector does not track a dict or a tuple that holds only arrays and numbers.
    if (!PyDict_CheckExact(object) && !PyTuple_CheckExact(object)) {
      self.add_if_wanted(object);
    } else if (!PyObject_GC_IsTracked(object) && self.seen.insert(object).second) {
      self.containers.push_back(object);
    }
    return 0;
  }
};

// The instances of `types` that other objects refer to, or else those that the collector tracks.
// No Python runs meanwhile: a thread that is building a tuple fails if another refers to it.
nb::list instances(const nb::tuple& types, bool referred_to) {
  Census census;
  for (const nb::handle type : types) {
    if (!type.is_type()) throw nb::type_error("instances() takes a tuple of classes");
    census.types.push_back(reinterpret_cast<PyTypeObject*>(type.ptr()));
  }
  nb::list found;
  const nb::object tracked = nb::module_::import_("gc").attr("get_objects")();
  for (const nb::handle object : tracked) {
    if (referred_to) {
      census.containers.push_back(object.ptr());
    } else {
      census.add_if_wanted(object.ptr());
    }
  }
  while (!census.containers.empty()) {
    PyObject* container = census.containers.back();
    census.containers.pop_back();
    const traverseproc traverse = Py_TYPE(container)->tp_traverse;
    if (traverse) traverse(container, Census::visit, &census);
  }
  for (PyObject* object : census.found) found.append(nb::handle(object));
  return found;
}

}  // namespace

void bind_growth(nb::module_& module) {
  module.def("instances", instances, nb::arg("types"), nb::arg("referred_to"));
  nb::class_<Growth>(module, "Growth")
      .def("now", &Growth::now)
      .def("set_alarm", &Growth::set_alarm)
      .def("sites_at", &Growth::sites_at)
      .def("take_news", [](Growth& self) { return describe(self.take_news()); })
      .def("climbs", [](Growth& self) { return describe(self.climbs()); })
      .def("sample",
           [](Growth& self, SiteId site, u64 since) {
             return records("KeptBlock", self.sample(site, since), [](const KeptBlock& each) {
               return nb::make_tuple(each.address, each.size, each.framework);
             });
           })
      .def("totals", [](Growth& self) {
        return records("SiteTotal", self.totals(), [](const SiteTotal& each) {
          return nb::make_tuple(each.site, each.peak_bytes, each.allocated_bytes, each.allocations);
        });
      });
}

}  // namespace arena
