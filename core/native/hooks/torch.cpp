// PyTorch's pluggable CUDA allocator. The signatures are those in CUDAPluggableAllocator.h.
//
// PyTorch passes no context and never lets go of an allocator, so the state here is the process's,
// and is never destroyed. What is rare (graph pools, empty_cache) goes to a Python object, the
// delegate: see arena_client/hooks/torch.py.
#include <cxxabi.h>

#include <functional>

#include "hook.h"

namespace nb = nanobind;

struct CUstream_st;

namespace arena {
namespace {

using PoolId = std::pair<unsigned long long, unsigned long long>;

constexpr int kMaxDevices = 128;  // PyTorch numbers them with a signed byte
constexpr Stream kLegacyStream = 1, kPerThreadStream = 2;

// Enough of c10::OutOfMemoryError to throw one without linking to PyTorch.
struct SourceLocation {
  const char *function, *file;
  u32 line;
};
using ErrorConstructor = void (*)(void* error, SourceLocation, std::string message);
constexpr size_t kErrorBytes = 1024;  // several times its size

struct Entry {
  Hook hook;
  Entry* const older;
};

struct State {
  PyObject* delegate;
  ErrorConstructor construct_error;
  std::type_info* error_type;
  std::atomic<Entry*> newest;  // every arena that has served, since its tensors may outlive that
  std::atomic<Entry*> serving[kMaxDevices];
} state;

Stream handle_of(CUstream_st* stream) {
  const Stream handle = reinterpret_cast<Stream>(stream);
  return handle <= kPerThreadStream ? kLegacyStream : handle;
}

[[noreturn]] void throw_to_torch(const Refusal& refusal) {
  if (!refusal.out_of_memory) throw std::runtime_error("arena-broker: " + refusal.message);
  // Libraries that look for a batch size that fits match these first words.
  const std::string message = "CUDA out of memory. arena-broker: " + refusal.message;
  if (!state.construct_error) throw std::runtime_error(message);
  void* error = abi::__cxa_allocate_exception(kErrorBytes);
  state.construct_error(error, {__func__, __FILE__, __LINE__}, message);
  abi::__cxa_throw(error, state.error_type,
                   [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
}

Hook& hook_for(int device) {
  if (device < 0 || device >= kMaxDevices) throw Refusal{"there is no such GPU"};
  for (;;) {
    Entry* entry = state.serving[device].load(std::memory_order_acquire);
    if (entry && entry->hook.heap.usable()) return entry->hook;
    if (!state.delegate || !python_is_running()) throw Refusal{"no arena is open"};
    const InPython in_python;
    try {
      nb::handle(state.delegate).attr("find_arena")(device);
    } catch (const nb::python_error& error) {
      throw Refusal{nb::str(error.value()).c_str(), error.matches(PyExc_MemoryError)};
    }
  }
}

// PyTorch calls some of these from destructors, so a failure is printed and not thrown.
template <class... Args>
void tell_delegate(const char* method, Args... args) noexcept {
  if (!state.delegate || !python_is_running()) return;
  const InPython in_python;
  const auto call = [&] { return nb::getattr(state.delegate, method)(args...).release().ptr(); };
  if (!nb::steal(guarded(call))) PyErr_WriteUnraisable(state.delegate);
}

void set_torch_delegate(nb::object delegate, u64 error_constructor, u64 error_type) {
  state.construct_error = reinterpret_cast<ErrorConstructor>(error_constructor);
  state.error_type = reinterpret_cast<std::type_info*>(error_type);
  state.delegate = delegate.release().ptr();
}

void serve_torch(int device, nb::object arena, nb::object make_room) {
  if (device < 0 || device >= kMaxDevices) throw nb::value_error("there is no such GPU");
  Entry* entry = state.newest;
  while (entry && !entry->hook.serves(arena)) entry = entry->older;
  if (!entry) {
    entry = new Entry{{std::move(arena), std::move(make_room), Space::kShared}, state.newest};
    state.newest = entry;
  }
  state.serving[device] = entry;
}

}  // namespace

void bind_torch_hook(nb::module_& module) {
  module.def("set_torch_delegate", set_torch_delegate).def("serve_torch", serve_torch);
}

#pragma GCC visibility push(default)
extern "C" {

void* arena_torch_alloc(size_t size, int device, CUstream_st* stream) {
  if (!size) return nullptr;  // as PyTorch's own allocator does
  try {
    Hook& hook = hook_for(device);
    const u64 address = size <= kMaxBlockBytes ? hook.try_alloc(size, handle_of(stream)) : 0;
    return reinterpret_cast<void*>(address ? address : hook.alloc_growing(size, handle_of(stream)));
  } catch (const Refusal& refusal) {
    throw_to_torch(refusal);
  }
}

void arena_torch_free(void* pointer, size_t, int, CUstream_st*) {
  Entry* entry = pointer ? state.newest.load() : nullptr;
  while (entry && !entry->hook.free(reinterpret_cast<u64>(pointer))) entry = entry->older;
}

void arena_torch_record_stream(void* pointer, CUstream_st* stream) {
  for (Entry* entry = state.newest; entry; entry = entry->older) {
    entry->hook.heap.record_stream_at(reinterpret_cast<u64>(pointer), handle_of(stream));
  }
}

void arena_torch_empty_cache() { tell_delegate("empty_cache"); }

// The arena asks the driver which streams are capturing, so it needs no filter.
void arena_torch_begin_pool(int device, PoolId pool, std::function<bool(CUstream_st*)>) {
  tell_delegate("begin_pool", device, pool.first, pool.second);
}

void arena_torch_end_pool(int device, PoolId pool) {
  tell_delegate("end_pool", device, pool.first, pool.second);
}

void arena_torch_release_pool(int device, PoolId pool) {
  tell_delegate("release_pool", device, pool.first, pool.second);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace arena
