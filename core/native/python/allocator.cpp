// Allocator: the base class of a runtime, with alloc and empty.
#include <cstring>

#include "objects.h"

namespace nb = nanobind;

namespace arena {
namespace {

constexpr Py_ssize_t kMaxDimensions = 32;

PyTypeObject* allocator_type;

// A task or thread starts with a copy of its creator's context variables, but not in its
// creator's scope. So a frame names the context that it was set in, and counts only there.
void* current_context() { return PyThreadState_Get()->context; }

// A frame is the pair (this as bytes, the scope). Python integers would be slower to read.
struct FrameKey {
  void* context;
  ScopeId scope;
};

FrameKey key_of(PyObject* frame) {
  FrameKey key;
  std::memcpy(&key, PyBytes_AS_STRING(PyTuple_GET_ITEM(frame, 0)), sizeof key);
  return key;
}

PyObject* own_frame(const Allocator* self) {
  PyObject* frame = nullptr;
  if (!self->frame || PyContextVar_Get(self->frame, nullptr, &frame) < 0 || !frame) return nullptr;
  Py_DECREF(frame);  // the context keeps it
  return frame != Py_None && key_of(frame).context == current_context() ? frame : nullptr;
}

PyObject* place(Allocator* self, u64 nbytes, PyObject* shape, PyObject* dtype, Stream stream,
                u16 flags) {
  const Request request{nbytes,
                        stream,
                        self->scope(),
                        self->site(),
                        flags,
                        Space::kShared,
                        std::exchange(self->forgotten, 0)};
  Placed placed = self->heap ? self->heap->alloc(request) : Placed{};
  if (!placed.id) {
    const nb::object reply = self->python.grow(self->object(), nbytes, stream, request.site, flags);
    placed = {nb::cast<u64>(reply[0]), nb::cast<u64>(reply[1]), self->sites != nullptr};
  }
  nb::object storage =
      nb::steal(new_storage(self, placed.id, placed.address, nbytes, shape, dtype));
  if (storage && placed.attention) self->python.attend(self->object());
  return storage.release().ptr();
}

// Whether `number` is a plain int that could be a size.
bool read_size(PyObject* number, u64& size) {
  if (!PyLong_CheckExact(number)) return false;
  int overflow;
  size = static_cast<u64>(PyLong_AsLongLongAndOverflow(number, &overflow));
  return size <= kMaxBlockBytes;
}

PyObject* delegate(Allocator* self, nb::handle callback, PyObject* const* args, Py_ssize_t count,
                   PyObject* keywords) {
  const nb::object method = nb::steal(PyMethod_New(callback.ptr(), self->object().ptr()));
  if (!method) return nullptr;
  return sleeping_if_ended(
      [&] { return PyObject_Vectorcall(method.ptr(), args, count, keywords); });
}

PyObject* alloc(Allocator* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    u64 nbytes;
    if (count != 1 || keywords || !read_size(args[0], nbytes)) {
      return delegate(self, self->python.alloc, args, count, keywords);
    }
    return place(self, nbytes, nullptr, nullptr, self->stream, 0);
  });
}

// Sets last_dtype. False for an unhashable spelling, such as a list, which could change later.
bool resolve_dtype(Allocator* self, PyObject* spelling) {
  if (spelling == self->last_spelling) return true;
  if (PyObject_Hash(spelling) == -1) {
    PyErr_Clear();
    return false;
  }
  nb::object dtype = self->python.dtype(nb::handle(spelling));
  self->last_itemsize = nb::cast<u64>(dtype.attr("itemsize"));
  const nb::object old = nb::steal(std::exchange(self->last_dtype, dtype.release().ptr()));
  Py_XSETREF(self->last_spelling, Py_NewRef(spelling));
  return true;
}

bool multiply_extents(PyObject* shape, u64& nbytes) {
  if (!PyTuple_CheckExact(shape) || PyTuple_GET_SIZE(shape) > kMaxDimensions) return false;
  for (Py_ssize_t axis = 0; axis < PyTuple_GET_SIZE(shape); ++axis) {
    u64 extent;
    if (!read_size(PyTuple_GET_ITEM(shape, axis), extent) || !extent) return false;
    if (__builtin_mul_overflow(nbytes, extent, &nbytes)) return false;
  }
  return nbytes <= kMaxBlockBytes;
}

PyObject* empty(Allocator* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    const bool shape_and_dtype =
        keywords ? count == 1 && PyTuple_GET_SIZE(keywords) == 1 &&
                       !PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, 0), "dtype")
                 : count == 2;
    if (shape_and_dtype && resolve_dtype(self, args[1])) {
      const nb::object dtype = nb::borrow(self->last_dtype);
      u64 nbytes = self->last_itemsize;
      const nb::object shape =
          PyLong_CheckExact(args[0]) ? nb::steal(PyTuple_Pack(1, args[0])) : nb::borrow(args[0]);
      if (shape && multiply_extents(shape.ptr(), nbytes)) {
        return place(self, nbytes, shape.ptr(), dtype.ptr(), self->stream, 0);
      }
    }
    return delegate(self, self->python.empty, args, count, keywords);
  });
}

PyObject* or_null(PyObject* object) { return object == Py_None ? nullptr : object; }

PyObject* place_checked(Allocator* self, PyObject* args) {
  unsigned long long nbytes, stream;
  PyObject *shape, *dtype;
  unsigned short flags;
  if (!PyArg_ParseTuple(args, "KOOKH", &nbytes, &shape, &dtype, &stream, &flags)) return nullptr;
  return guarded(
      [&] { return place(self, nbytes, or_null(shape), or_null(dtype), stream, flags); });
}

PyObject* wrap(Allocator* self, PyObject* args) {
  unsigned long long id, address, nbytes;
  PyObject *shape, *dtype;
  if (!PyArg_ParseTuple(args, "KKKOO", &id, &address, &nbytes, &shape, &dtype)) return nullptr;
  return new_storage(self, id, address, nbytes, or_null(shape), or_null(dtype));
}

PyObject* get_scope(Allocator* self, PyObject*) {
  PyObject* frame = own_frame(self);
  return Py_NewRef(frame ? PyTuple_GET_ITEM(frame, 1) : Py_None);
}

PyObject* set_scope(Allocator* self, PyObject* args) {
  PyObject* scope;
  unsigned long long id;
  if (!PyArg_ParseTuple(args, "OK", &scope, &id)) return nullptr;
  return guarded([&] {
    nb::object frame = nb::none();
    if (scope != Py_None) {
      Py_XDECREF(PyContext_CopyCurrent());  // a thread has no context until one is asked for
      const FrameKey key{current_context(), id};
      frame = nb::make_tuple(nb::bytes(&key, sizeof key), nb::handle(scope));
    }
    return PyContextVar_Set(self->frame, frame.ptr());
  });
}

PyObject* site(Allocator* self, PyObject*) { return PyLong_FromUnsignedLong(self->site()); }

PyObject* record_sites(Allocator* self, PyObject* sites) {
  return guarded([&] {
    if (self->sites) Py_RETURN_NONE;
    self->sites = nb::cast<Sites*>(nb::handle(sites));
    self->sites_object = Py_NewRef(sites);
    Py_RETURN_NONE;
  });
}

int init(Allocator* self, PyObject* args, PyObject* keywords) {
  PyObject* heap;
  unsigned long long stream;
  if (!PyArg_ParseTuple(args, "OK", &heap, &stream)) return -1;
  if (self->arguments || !keywords) {
    PyErr_SetString(PyExc_TypeError, "an allocator is set up once, with its callbacks");
    return -1;
  }
  nb::try_cast(nb::handle(heap), self->heap);
  self->arguments = Py_NewRef(args);
  self->keywords = Py_NewRef(keywords);
#define ARENA_READ(name)                                     \
  self->python.name = PyDict_GetItemString(keywords, #name); \
  if (!self->python.name) self->python.name = Py_None;
  ARENA_CALLBACKS(ARENA_READ)
#undef ARENA_READ
  self->stream = stream;
  self->frame = PyContextVar_New("arena_scope", nullptr);
  return self->frame ? 0 : -1;
}

void dealloc(Allocator* self) {
  for (PyObject* held : {self->frame, self->sites_object, self->arguments, self->keywords,
                         self->last_spelling, self->last_dtype}) {
    Py_XDECREF(held);
  }
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

PyMethodDef methods[] = {
    {"alloc", as_method(alloc), METH_FASTCALL | METH_KEYWORDS,
     "alloc($self, nbytes, *, persistent=False, stream=None)\n--\n\n"
     "Allocate uninitialised bytes, in the caller's innermost scope unless persistent."},
    {"empty", as_method(empty), METH_FASTCALL | METH_KEYWORDS,
     "empty($self, shape, dtype='float32', *, persistent=False, stream=None)\n--\n\n"
     "Allocate uninitialised storage, in the caller's innermost scope unless persistent."},
    {"place", as_method(place_checked), METH_VARARGS, nullptr},
    {"wrap", as_method(wrap), METH_VARARGS, nullptr},
    {"scope", as_method(get_scope), METH_NOARGS, nullptr},
    {"set_scope", as_method(set_scope), METH_VARARGS, nullptr},
    {"site", as_method(site), METH_NOARGS, nullptr},
    {"record_sites", as_method(record_sites), METH_O, nullptr},
    {},
};

}  // namespace

ScopeId Allocator::scope() const {
  PyObject* frame = own_frame(this);
  return frame ? key_of(frame).scope : 0;
}

Allocator* as_allocator(PyObject* object) {
  const bool is_one = PyObject_TypeCheck(object, allocator_type);
  return is_one ? reinterpret_cast<Allocator*>(object) : nullptr;
}

void bind_allocator(nb::module_& module) {
  PyType_Slot slots[] = {slot(Py_tp_new, PyType_GenericNew),
                         slot(Py_tp_init, init),
                         slot(Py_tp_dealloc, dealloc),
                         {Py_tp_methods, methods},
                         {}};
  allocator_type = add_type(module, "Allocator",
                            {"arena_core._native.Allocator", sizeof(Allocator), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots});
}

}  // namespace arena
