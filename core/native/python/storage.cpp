// Storage, and the View that a raw array holds. Storage's other methods are written in Python
// (arena_client/memory/storage.py).
#include "objects.h"

namespace nb = nanobind;

namespace arena {
namespace {

PyTypeObject* storage_type;
nb::handle export_array;  // makes the array behind a storage's buffer protocol

// Keeps a storage referenced and its memory mapped, and offers the bytes on the host device.
struct View {
  PyObject_HEAD Storage* storage;
  bool writable;
};

nb::handle object_of(Storage* storage) { return reinterpret_cast<PyObject*>(storage); }

Storage* as_storage(nb::handle object) {
  if (!Py_IS_TYPE(object.ptr(), storage_type)) throw nb::type_error("expected a storage");
  return reinterpret_cast<Storage*>(object.ptr());
}

// For a deallocator, where nothing can be raised.
template <class... Args>
void call_quietly(nb::handle callback, Args... args) noexcept {
  const nb::error_scope pending;
  const auto call = [&] { return callback(args...).release().ptr(); };
  if (!nb::steal(guarded(call))) PyErr_WriteUnraisable(callback.ptr());
}

void drop_block(Allocator* owner, BlockId id) noexcept {
  if (!owner->heap) return call_quietly(owner->python.drop, id, owner->site());
  owner->heap->after_drop(owner->heap->drop(id, owner->site()));
}

void drop_view(const Storage* storage) noexcept {
  SharedHeap* heap = storage->owner->heap;
  if (!heap) return call_quietly(storage->owner->python.drop_view, storage->id);
  heap->after_drop(heap->drop_view(storage->id));
}

[[noreturn]] void raise_dead(Storage* storage, const char* operation) {
  const nb::object error = storage->owner->python.dead_error(object_of(storage), operation);
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.ptr())), error.ptr());
  throw nb::python_error();
}

void add_view(Storage* storage) {
  const Allocator* owner = storage->owner;
  const bool added = owner->heap
                         ? owner->heap->add_view(storage->id, owner->site())
                         : nb::cast<bool>(owner->python.add_view(storage->id, owner->site()));
  if (!added) raise_dead(storage, "a raw view");
}

bool is_alive(const Storage* self) {
  if (self->owner->heap) return self->owner->heap->alive(self->id);
  return nb::cast<bool>(self->owner->python.alive(self->id));
}

Storage* make(Allocator* owner, Storage* root, BlockId id, u64 address, u64 nbytes, PyObject* shape,
              PyObject* dtype) {
  Storage* self = PyObject_New(Storage, storage_type);
  if (!self) return nullptr;
  Py_INCREF(owner);
  Py_XINCREF(root);
  self->owner = owner;
  self->root = root;
  self->id = id;
  self->address = address;
  self->nbytes = nbytes;
  self->shape = Py_XNewRef(shape);
  self->dtype = Py_XNewRef(dtype);
  self->weak_references = nullptr;
  self->freed = self->exported = false;
  return self;
}

void dealloc(Storage* self) {
  if (self->weak_references) PyObject_ClearWeakRefs(reinterpret_cast<PyObject*>(self));
  if (self->exported) drop_view(self);
  if (!self->root) {
    BlockId& forgotten = self->owner->forgotten;
    if (self->freed && !forgotten) {
      forgotten = self->id;
    } else {
      drop_block(self->owner, self->id);
    }
  }
  Py_XDECREF(self->root);
  Py_XDECREF(self->shape);
  Py_XDECREF(self->dtype);
  Py_DECREF(self->owner);
  PyObject_Free(self);
  Py_DECREF(storage_type);
}

PyObject* free_block(Storage* self, PyObject*) {
  return guarded([&] {
    const Allocator* owner = self->owner;
    if (owner->heap) {
      self->freed = owner->heap->free(self->id, owner->site());
    } else {
      owner->python.free(self->id, owner->site());
    }
    Py_RETURN_NONE;
  });
}

nb::object part(nb::handle whole, u64 offset, u64 nbytes, nb::tuple shape, nb::handle dtype) {
  Storage* self = as_storage(whole);
  Storage* made =
      make(self->owner, self->root ? self->root : self, self->id, self->address + offset, nbytes,
           shape.ptr(), dtype.is_none() ? nullptr : dtype.ptr());
  if (!made) throw nb::python_error();
  return nb::steal(object_of(made));
}

void mark_exported(nb::handle storage) {
  Storage* self = as_storage(storage);
  add_view(self);
  if (std::exchange(self->exported, true)) drop_view(self);
}

nb::tuple unpack(nb::handle storage) {
  const Storage* self = as_storage(storage);
  const u64 offset = self->root ? self->address - self->root->address : 0;
  return nb::make_tuple(self->owner->object(), self->id, self->address, offset, bool(self->dtype));
}

PyObject* get_alive(Storage* self, void*) {
  return guarded([&] { return PyBool_FromLong(is_alive(self)); });
}

PyObject* get_ptr(Storage* self, void*) {
  return guarded([&] {
    if (!is_alive(self)) raise_dead(self, "ptr");
    return PyLong_FromUnsignedLongLong(self->address);
  });
}

PyObject* get_shape(Storage* self, void*) {
  if (self->shape) return Py_NewRef(self->shape);
  return Py_BuildValue("(K)", static_cast<unsigned long long>(self->nbytes));
}

PyObject* get_dtype(Storage* self, void*) {
  return guarded([&] {
    if (self->dtype) return Py_NewRef(self->dtype);
    return nb::module_::import_("numpy").attr("dtype")("uint8").release().ptr();
  });
}

int storage_buffer(PyObject* self, Py_buffer* buffer, int flags) {
  buffer->obj = nullptr;
  const nb::object array = nb::steal(PyObject_CallOneArg(export_array.ptr(), self));
  return array ? PyObject_GetBuffer(array.ptr(), buffer, flags) : -1;
}

PyObject* new_view(PyTypeObject* type, PyObject* args, PyObject*) {
  Storage* storage;
  int writable;
  if (!PyArg_ParseTuple(args, "O!p", storage_type, &storage, &writable)) return nullptr;
  return guarded([&] {
    add_view(storage);
    View* self = PyObject_New(View, type);
    if (self) {
      Py_INCREF(storage);
      self->storage = storage;
      self->writable = writable;
    } else {
      drop_view(storage);
    }
    return reinterpret_cast<PyObject*>(self);
  });
}

void dealloc_view(View* self) {
  drop_view(self->storage);
  Py_DECREF(self->storage);
  PyTypeObject* type = Py_TYPE(self);
  PyObject_Free(self);
  Py_DECREF(type);
}

int view_buffer(View* self, Py_buffer* buffer, int flags) {
  alignas(kAlignment) static char nothing;  // NumPy takes a null pointer as a request to allocate
  const Storage* storage = self->storage;
  void* start = storage->nbytes ? reinterpret_cast<void*>(storage->address) : &nothing;
  return PyBuffer_FillInfo(buffer, reinterpret_cast<PyObject*>(self), start,
                           static_cast<Py_ssize_t>(storage->nbytes), !self->writable, flags);
}

template <class Getter>
PyGetSetDef property(const char* name, Getter get, const char* doc) {
  return {name, reinterpret_cast<getter>(get), nullptr, doc, nullptr};
}

PyMethodDef methods[] = {
    {"free", as_method(free_block), METH_NOARGS,
     "free($self)\n--\n\nReclaim the block now, or at its last unpin. Harmless if it is dead."},
    {},
};

PyGetSetDef properties[] = {
    property("alive", get_alive, "Whether the block has not been reclaimed."),
    property("ptr", get_ptr, "The address in this process. It keeps nothing alive."),
    property("shape", get_shape, "The extent of each axis."),
    property("dtype", get_dtype, "The element type, as a NumPy dtype."),
    {},
};

PyMemberDef members[] = {
    {"nbytes", T_ULONGLONG, offsetof(Storage, nbytes), READONLY, "The size in bytes."},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Storage, weak_references), READONLY, nullptr},
    {},
};

PyMemberDef view_members[] = {
    {"storage", T_OBJECT, offsetof(View, storage), READONLY, nullptr},
    {},
};

}  // namespace

PyObject* new_storage(Allocator* owner, BlockId id, u64 address, u64 nbytes, PyObject* shape,
                      PyObject* dtype) {
  Storage* self = make(owner, nullptr, id, address, nbytes, shape, dtype);
  if (!self) drop_block(owner, id);
  return reinterpret_cast<PyObject*>(self);
}

void bind_storage(nb::module_& module) {
  static char doc[] = "A block of an arena, seen with a dtype and a shape.";
  PyType_Slot slots[] = {slot(Py_tp_dealloc, dealloc),
                         slot(Py_bf_getbuffer, storage_buffer),
                         {Py_tp_methods, methods},
                         {Py_tp_getset, properties},
                         {Py_tp_members, members},
                         {Py_tp_doc, doc},
                         {}};
  storage_type = add_type(module, "Storage",
                          {"arena_client.Storage", sizeof(Storage), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots});

  module.def("part", part, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("mark_exported", mark_exported)
      .def("unpack", unpack)
      .def("set_storage_exporter", [](nb::object function) { export_array = function.release(); });

  PyType_Slot view_slots[] = {slot(Py_tp_new, new_view),
                              slot(Py_tp_dealloc, dealloc_view),
                              slot(Py_bf_getbuffer, view_buffer),
                              {Py_tp_members, view_members},
                              {}};
  add_type(module, "View",
           {"arena_core._native.View", sizeof(View), 0, Py_TPFLAGS_DEFAULT, view_slots});
}

}  // namespace arena
