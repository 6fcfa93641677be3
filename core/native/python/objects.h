// The Python types that every allocation goes through. They are written against CPython's own
// API, because a binding layer's dispatch would cost more than the allocation does.
//
// Only the common case is here. Whatever is unusual or slow goes to a callback that the allocator
// was given when it was made.
#pragma once

#include <nanobind/nanobind.h>
#include <structmember.h>

#include "shared_heap.h"
#include "shutdown.h"
#include "sites.h"

namespace arena {

// Allocator's keyword arguments, which _native.pyi describes.
#define ARENA_CALLBACKS(X) \
  X(free)                  \
  X(drop)                  \
  X(add_view)              \
  X(drop_view) X(alive) X(dead_error) X(alloc) X(empty) X(dtype) X(grow) X(collect) X(attend)

struct Callbacks {
#define ARENA_FIELD(name) nanobind::handle name;
  ARENA_CALLBACKS(ARENA_FIELD)
#undef ARENA_FIELD
};

struct Allocator {
  PyObject ob_base;
  SharedHeap* heap;  // null if Python keeps the blocks, and the callbacks answer for them
  Sites* sites;      // null unless call sites are recorded
  Stream stream;
  BlockId forgotten;  // a dead block that the next allocation drops, to save taking the lock
  Callbacks python;
  PyObject *arguments, *keywords, *sites_object;  // these own the heap, callbacks and sites
  PyObject* frame;  // a ContextVar: None, or (FrameKey as bytes, scope)

  PyObject *last_spelling, *last_dtype;  // empty()'s latest dtype, as given and as NumPy has it
  u64 last_itemsize;

  nanobind::handle object() const { return reinterpret_cast<const PyObject*>(this); }
  SiteId site() const { return sites ? sites->here() : 0; }
  // The caller's innermost scope, or 0. Needs the GIL.
  ScopeId scope() const;
};

struct Storage {
  PyObject ob_base;
  Allocator* owner;
  Storage* root;  // what this is a part of, or null if it owns the block
  BlockId id;
  u64 address, nbytes;
  PyObject *shape, *dtype;  // null for plain bytes
  PyObject* weak_references;
  bool freed;
  bool exported;  // counts as one raw view, for a consumer that never says when it has finished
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
    return sleeping_if_ended(body);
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
void bind_growth(nanobind::module_& module);
void bind_heap(nanobind::module_& module);
void bind_trace_text(nanobind::module_& module);
void bind_faults(nanobind::module_& module);
void bind_interrupts(nanobind::module_& module);
void bind_termination(nanobind::module_& module);
void bind_numpy_hook(nanobind::module_& module);
void bind_torch_hook(nanobind::module_& module);
void bind_torch_cpu_hook(nanobind::module_& module);
void bind_torch_watch(nanobind::module_& module);

}  // namespace arena
