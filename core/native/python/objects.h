// The Python types that every allocation goes through. They are written against CPython's own
// API, because a binding layer's dispatch would cost more than the allocation does.
//
// Only the common case is here. Whatever is unusual or slow goes to a method of the Python
// subclass (arena_client/arena.py) or to the arena's engine.
#pragma once

#include <nanobind/nanobind.h>
#include <structmember.h>

#include <array>

#include "shared_heap.h"
#include "sites.h"

namespace arena {

struct Allocator {
  PyObject_HEAD
  SharedHeap* heap;  // null where the blocks are kept elsewhere, and `engine` answers for them
  Sites* sites;      // null unless call sites are recorded
  Stream stream;
  BlockId forgotten;  // freed and then dropped; the next allocation tells the heap
  PyObject *engine, *heap_object, *sites_object;
  PyObject* frame;  // a ContextVar: None, or (FrameKey as bytes, scope)

  struct KnownDtype {
    PyObject *spelling, *dtype;
    u64 itemsize;
  };
  std::array<KnownDtype, 8> dtypes;
  unsigned next_dtype;

  SiteId site() const { return sites ? sites->here() : 0; }
  // The caller's innermost scope, or 0. Needs the GIL.
  ScopeId scope() const;
};

struct Storage {
  PyObject_HEAD
  Allocator* owner;
  Storage* root;  // what this is a part of, or null if it owns the block
  BlockId id;
  u64 address, nbytes;
  PyObject *shape, *dtype;  // null for plain bytes
  PyObject* weak_references;
  bool freed;
  bool exported;  // it stands in for a raw view whose end cannot be seen
};

// Null if `object` is not an Allocator.
Allocator* as_allocator(PyObject* object);
// Takes over the block's owner reference, even if it fails.
PyObject* new_storage(Allocator* owner, BlockId id, u64 address, u64 nbytes, PyObject* shape,
                      PyObject* dtype);

// Runs C++ that may throw from a function that CPython calls directly.
template <class Body>
PyObject* guarded(Body body) noexcept {
  try {
    return body();
  } catch (nanobind::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <class Function>
PyCFunction as_method(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

template <class Function>
PyType_Slot slot(int id, Function* function) {
  return {id, reinterpret_cast<void*>(function)};
}

PyTypeObject* add_type(nanobind::module_& module, const char* name, PyType_Spec spec);

void bind_allocator(nanobind::module_& module);
void bind_storage(nanobind::module_& module);
void bind_heap(nanobind::module_& module);
void bind_numpy_hook(nanobind::module_& module);
void bind_torch_hook(nanobind::module_& module);

}  // namespace arena
