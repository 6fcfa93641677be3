// NumPy's data allocator (NEP 49), over private pages.
//
// NumPy's own allocator serves where the arena cannot, so each free and realloc checks the address.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string_view>
#include <utility>

#include "devices/host.h"
#include "hook.h"

namespace nb = nanobind;

namespace arena {
namespace {

// PyDataMem_Handler, version 1, and its places in NumPy's table of C functions. Declaring them
// here lets one build serve every NumPy from 1.22 on.
struct Handler {
  char name[127];
  u8 version;
  void* context;
  void* (*malloc)(void* context, size_t size);
  void* (*calloc)(void* context, size_t count, size_t size);
  void* (*realloc)(void* context, void* pointer, size_t size);
  void (*free)(void* context, void* pointer, size_t size);
};
constexpr int kArrayType = 2, kSetHandler = 304, kDefaultHandler = 306;
constexpr const char* kCapsuleName = "mem_handler";

// The starts of PyArray_Descr and PyArrayObject, which are the same in NumPy 1 and 2.
struct Descriptor {
  PyObject ob_base;
  PyTypeObject* scalar_type;
  char kind, code, byte_order;
};
struct Array {
  PyObject ob_base;
  char* data;
  int dimensions;
  Py_ssize_t *shape, *strides;
  PyObject* base;
  Descriptor* dtype;
};

// A handler is told only a size. But NumPy makes an array's object and sets its dtype just before
// it asks for the data, so the newest ndarray says what the memory is for. All this needs the GIL.
struct NewestArray {
  PyTypeObject* type;
  allocfunc stock_alloc;
  freefunc stock_free;
  Array* array;
} newest;

void watch_new_arrays(PyTypeObject* type) {
  if (newest.type) return;
  newest = {type, type->tp_alloc, type->tp_free, nullptr};
  type->tp_alloc = [](PyTypeObject* subtype, Py_ssize_t items) {
    PyObject* object = newest.stock_alloc(subtype, items);
    newest.array = subtype == newest.type ? reinterpret_cast<Array*>(object) : nullptr;
    return object;
  };
  type->tp_free = [](void* object) {
    if (object == newest.array) newest.array = nullptr;
    newest.stock_free(object);
  };
}

// NumPy always asks for zeroed memory for objects. Subclasses and work buffers have no known dtype.
Contents next_contents(bool zeroed) {
  const Array* array = std::exchange(newest.array, nullptr);
  Contents contents{/*array=*/true, /*scalar=*/false, /*objects=*/zeroed, zeroed};
  if (!array || array->data || !array->dtype) return contents;
  const Descriptor& dtype = *array->dtype;
  contents.scalar = !array->dimensions;
  const bool numeric = std::string_view("biufc").find(dtype.kind) != std::string_view::npos;
  contents.objects = zeroed && !numeric &&
                     nb::getattr(&dtype.ob_base, "hasobject", nb::handle(Py_True)).is(Py_True);
  const char code = dtype.byte_order == '>' ? 0 : Py_TOLOWER(dtype.code);
  if (code == 'f' || code == 'd') contents.float_bytes = code == 'f' ? 4 : 8;
  return contents;
}

struct NumpyHook {
  Handler handler;
  const Handler stock;
  Hook hook;
  bool is_default = false;  // as under `run`, and not through use("numpy")

  // NumPy keeps a cache of tiny buffers that needs no lock, and no arena is as quick as that.
  bool leaves_tiny_arrays() const { return is_default && !hook.watches_blocks(); }

  static NumpyHook& of(void* context) { return *static_cast<NumpyHook*>(context); }

  // Null if the arena refuses, and empty if NumPy's own allocator is to serve the request.
  std::optional<void*> place(size_t size, Contents contents) noexcept {
    try {
      const u64 address = hook.alloc_on_host(std::max<u64>(size, 1), {}, contents);
      return address ? std::optional(reinterpret_cast<void*>(address)) : std::nullopt;
    } catch (const Refusal&) {
    } catch (const std::exception&) {
    }
    return nullptr;
  }
};

// A large array of zeros may be touched only here and there, so the kernel zeroes it on demand.
void zero(void* pointer, size_t size) {
  char* const begin = static_cast<char*>(pointer);
  if (size >= kSparseBytes) {
    const size_t head = -reinterpret_cast<u64>(begin) % kHugePage;
    const size_t body = (size - head) / kHugePage * kHugePage;
    if (!madvise(begin + head, body, MADV_DONTNEED)) {
      std::memset(begin, 0, head);
      std::memset(begin + head + body, 0, size - head - body);
      return;
    }
  }
  std::memset(begin, 0, size);
}

void* numpy_malloc(void* context, size_t size) {
  NumpyHook& self = NumpyHook::of(context);
  if (size < kAlignment && self.leaves_tiny_arrays()) {
    return self.stock.malloc(self.stock.context, size);
  }
  const std::optional<void*> placed = self.place(size, next_contents(false));
  return placed ? *placed : self.stock.malloc(self.stock.context, size);
}

void* numpy_calloc(void* context, size_t count, size_t size) {
  NumpyHook& self = NumpyHook::of(context);
  size_t bytes;
  if (__builtin_mul_overflow(count, size, &bytes)) return nullptr;
  const bool tiny = bytes < kAlignment && self.leaves_tiny_arrays();
  const std::optional<void*> placed = tiny ? std::nullopt : self.place(bytes, next_contents(true));
  if (!placed) return self.stock.calloc(self.stock.context, count, size);
  if (*placed) zero(*placed, bytes);
  return *placed;
}

// May run without the GIL, as may NumPy's own realloc, but not its malloc.
void* numpy_realloc(void* context, void* pointer, size_t size) {
  NumpyHook& self = NumpyHook::of(context);
  const u64 address = reinterpret_cast<u64>(pointer);
  const std::optional<u64> old_size = pointer ? self.hook.heap.size_at(address) : 0;
  if (!old_size) return self.stock.realloc(self.stock.context, pointer, size);
  const Contents unknown{true, false, /*objects=*/true};
  const std::optional<void*> placed = self.place(size, unknown);
  void* moved = placed ? *placed : self.stock.realloc(self.stock.context, nullptr, size);
  if (moved && pointer) {
    std::memcpy(moved, pointer, std::min<u64>(*old_size, size));
    self.hook.free(address);
  }
  return moved;
}

void numpy_free(void* context, void* pointer, size_t size) {
  NumpyHook& self = NumpyHook::of(context);
  const u64 address = reinterpret_cast<u64>(pointer);
  const bool foreign = address % kAlignment && self.leaves_tiny_arrays();
  if (foreign || !self.hook.free(address)) self.stock.free(self.stock.context, pointer, size);
}

void** table_of(const nb::capsule& api) { return static_cast<void**>(api.data()); }

PyObject* default_capsule(const nb::capsule& api) {
  return *static_cast<PyObject**>(table_of(api)[kDefaultHandler]);
}

Handler* handler_in(PyObject* capsule) {
  void* handler = PyCapsule_GetPointer(capsule, kCapsuleName);
  if (!handler) throw nb::python_error();
  return static_cast<Handler*>(handler);
}

// Each array holds its handler, which holds the arena.
nb::capsule numpy_handler(const nb::capsule& api, nb::object arena, nb::object make_room) {
  watch_new_arrays(static_cast<PyTypeObject*>(table_of(api)[kArrayType]));
  auto* self = new NumpyHook{
      {"arena_broker", 1, nullptr, numpy_malloc, numpy_calloc, numpy_realloc, numpy_free},
      *handler_in(default_capsule(api)),
      {std::move(arena), std::move(make_room), Space::kPrivate}};
  self->handler.context = self;
  return nb::capsule(&self->handler, kCapsuleName, [](void* handler) noexcept {
    delete &NumpyHook::of(static_cast<Handler*>(handler)->context);
  });
}

nb::object set_numpy_handler(const nb::capsule& api, const nb::capsule& handler) {
  const auto set = reinterpret_cast<PyObject* (*)(PyObject*)>(table_of(api)[kSetHandler]);
  PyObject* previous = set(handler.ptr());
  if (!previous) throw nb::python_error();
  return nb::steal(previous);
}

// A handler is a context variable, which a new thread does not inherit. Changing what its default
// points to reaches every thread. Older arrays are then freed here too, by NumPy's own function.
void set_default_numpy_handler(const nb::capsule& api, nb::capsule handler) {
  NumpyHook::of(handler_in(handler.ptr())->context).is_default = true;
  PyCapsule_SetPointer(default_capsule(api), handler_in(handler.ptr()));
  handler.release();  // an array may be freed at any time until the process ends
}

}  // namespace

void bind_numpy_hook(nb::module_& module) {
  module.def("numpy_handler", numpy_handler)
      .def("set_numpy_handler", set_numpy_handler)
      .def("set_default_numpy_handler", set_default_numpy_handler);
}

}  // namespace arena
