// PyTorch's pluggable CUDA allocator. The signatures are those in CUDAPluggableAllocator.h.
//
// PyTorch passes no context and never releases an allocator, so the state here is global and is
// never destroyed. Everything rare goes to callbacks from arena_client/frameworks/torch/cuda.py.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>

#include "torch_cuda.h"
#include "torch_cuda_figures.h"

namespace nb = nanobind;

namespace arena {
namespace {

constexpr int kDeviceToDevice = 3;  // a cudaMemcpyKind

// c10::Device, declared here so that nothing links to PyTorch.
struct CudaDevice {
  explicit CudaDevice(int device) : index(device) {}
  std::int8_t type = 1;
  DeviceIndex index;
};

// Symbols of PyTorch and the CUDA runtime, or null where frameworks/torch/symbols.py found none.
struct : TorchErrors {
  bool (*profiling)();
  void (*report_usage)(void*, std::int64_t change, size_t in_use, size_t reserved, CudaDevice);
  void (*report_refusal)(std::int64_t size, size_t in_use, size_t reserved, CudaDevice);
  void (*raw_delete)(void* allocator, void*);
  void (*enable_peer_access)(void* allocator, DeviceIndex, DeviceIndex);
  int (*copy)(void*, const void*, size_t, int kind, CUstream_st*);
  int (*copy_peer)(void*, int, const void*, int, size_t, CUstream_st*);
  int (*malloc)(void**, size_t);
  int (*free)(void*);
} torch;

struct Callbacks {
  nb::handle find_arena, empty_cache, begin_pool, end_pool, release_pool, largest_block,
      peer_enabled, refused, traced;
} callbacks;

struct Entry {
  Hook hook;
  Entry* const older;
};

struct {
  std::atomic<Entry*> newest;  // every arena that has served, since it may still hold tensors
  std::atomic<Entry*> serving[kMaxDevices];
  std::atomic<bool> tracing, exiting;
} state;

TorchFigures figures[kMaxDevices];

bool python_is_available() { return callbacks.find_arena && !state.exiting && python_is_running(); }

// A daemon thread that Python stopped inside a callback would keep the locks that finalizers need.
void stop_calling_python(void*) noexcept {
  state.exiting = true;
  wait_for_python_calls();
}

// Returns the callback's result, or 0 during shutdown. Throws Refusal.
template <class... Args>
u64 call(nb::handle callback, Args... args) {
  if (!python_is_available()) return 0;
  return call_python([&] { return callback(args...); }, PyExc_Exception);
}

// PyTorch calls some entry points from destructors, so a failure is printed and not thrown.
template <class... Args>
u64 call_or_print(nb::handle callback, Args... args) {
  try {
    return call(callback, args...);
  } catch (const Refusal& refusal) {
    if (!refusal.interrupted) {
      std::fprintf(stderr, "arena-broker: in the PyTorch hook: %s\n", refusal.message.c_str());
    }
    return 0;
  }
}

Hook* hook_for(int device) {
  Entry* entry = state.serving[device].load(std::memory_order_acquire);
  return entry && entry->hook.heap.usable() ? &entry->hook : nullptr;
}

u64 reserved_on(int device) {
  Hook* hook = hook_for(device);
  return hook ? hook->heap.reports.counters().reserved_bytes : 0;
}

void* allocate(size_t size, int device, Stream stream) {
  for (;;) {
    Hook* hook = hook_for(device);
    const u64 address = hook ? hook->try_alloc(size, stream) : 0;
    if (address) return reinterpret_cast<void*>(address);
    if (!python_is_available()) break;
    if (hook) {
      hook->grow(size, stream);
    } else {
      call(callbacks.find_arena, device);
    }
  }
  // Growing an arena needs Python. The last finalizers get what does not fit from CUDA itself.
  void* pointer = nullptr;
  if (torch.malloc && !torch.malloc(&pointer, size)) return pointer;
  throw Refusal{"an arena cannot grow while Python is shutting down", true};
}

// Tells the statistics, the profiler and the history of an allocation (1) or a free (-1).
template <int sign>
void announce(void* pointer, size_t size, int device, CUstream_st* stream) {
  const u64 in_use = figures[device].count<sign>(size);
  if (torch.profiling && torch.profiling()) {
    const std::int64_t change = sign * TorchFigures::rounded(size);
    torch.report_usage(pointer, change, in_use, reserved_on(device), CudaDevice(device));
  }
  if (state.tracing.load(std::memory_order_relaxed)) {
    call_or_print(callbacks.traced, sign > 0, device, u64(pointer), size, u64(stream));
  }
}

nb::capsule connect_torch(nb::dict symbols, std::array<nb::object, 9> given) {
#define FIND(name) torch.name = decltype(torch.name)(nb::cast<u64>(symbols[#name]))
  FIND(construct_error), FIND(error_type), FIND(profiling), FIND(report_usage);
  FIND(report_refusal), FIND(raw_delete), FIND(enable_peer_access);
  FIND(copy), FIND(copy_peer), FIND(malloc), FIND(free);
#undef FIND
  callbacks = std::apply([](auto&... each) { return Callbacks{each.release()...}; }, given);
  return nb::capsule(&state, stop_calling_python);
}

void serve_torch(int device, nb::object arena, nb::object make_room) {
  Entry* entry = state.newest;
  while (entry && !entry->hook.serves(arena)) entry = entry->older;
  if (!entry) {
    constexpr bool kAnnouncesCaptures = true;
    entry = new Entry{{std::move(arena), std::move(make_room), Space::kShared, kAnnouncesCaptures},
                      state.newest};
    state.newest = entry;
  }
  state.serving[checked_device(device)] = entry;
}

}  // namespace

void bind_torch_hook(nb::module_& module) {
  module.def("connect_torch", connect_torch).def("serve_torch", serve_torch);
  module.def("trace_torch", [](bool on) { state.tracing = on; });
  module.def("torch_figures", [](int device, bool reset_peaks, bool reset_totals) {
    return figures[checked_device(device)].read(reset_peaks, reset_totals);
  });
}

#pragma GCC visibility push(default)
extern "C" {

void* arena_torch_alloc(size_t size, int device, CUstream_st* stream) {
  if (!size) return nullptr;  // as PyTorch's own allocator does
  try {
    void* pointer = allocate(size, device, handle_of(stream));
    announce<1>(pointer, size, device, stream);
    return pointer;
  } catch (const Refusal& refusal) {
    if (refusal.out_of_memory) {
      if (torch.report_refusal) {
        const u64 in_use = figures[device].bytes_in_use();
        torch.report_refusal(size, in_use, reserved_on(device), CudaDevice(device));
      }
      call_or_print(callbacks.refused, device, size, u64(stream));
    }
    torch.raise(refusal);
  }
}

void arena_torch_free(void* pointer, size_t size, int device, CUstream_st* stream) {
  if (!pointer) return;
  announce<-1>(pointer, size, device, stream);  // before another thread can be given the address
  Entry* entry = state.newest;
  while (entry && !entry->hook.free(reinterpret_cast<u64>(pointer))) entry = entry->older;
  if (!entry && state.exiting && torch.free) torch.free(pointer);
}

void arena_torch_record_stream(void* pointer, CUstream_st* stream) {
  for (Entry* entry = state.newest; entry; entry = entry->older) {
    entry->hook.heap.record_stream_at(reinterpret_cast<u64>(pointer), handle_of(stream));
  }
}

void arena_torch_empty_cache() { call_or_print(callbacks.empty_cache); }

// The arena asks the driver which streams are capturing, so it needs no filter.
void arena_torch_begin_pool(int device, PoolId pool, std::function<bool(CUstream_st*)>) {
  call_or_print(callbacks.begin_pool, device, pool);
}

void arena_torch_end_pool(int device, PoolId pool) {
  call_or_print(callbacks.end_pool, device, pool);
}

void arena_torch_release_pool(int device, PoolId pool) {
  call_or_print(callbacks.release_pool, device, pool);
}

// The rest replace virtual functions that have no setter, so each takes the allocator first.

void arena_torch_cache_info(void*, DeviceIndex device, size_t* largest) {
  *largest = std::max<size_t>(*largest, call_or_print(callbacks.largest_block, int{device}));
}

// Every empty allocation is the null pointer, which PyTorch's table of allocations can hold only
// once, so freeing a second one would fail.
void arena_torch_raw_delete(void* allocator, void* pointer) {
  if (pointer) torch.raw_delete(allocator, pointer);
}

void arena_torch_enable_peer_access(void* allocator, DeviceIndex device, DeviceIndex owner) {
  torch.enable_peer_access(allocator, device, owner);
  try {
    call(callbacks.peer_enabled, int{device}, int{owner});
  } catch (const Refusal& refusal) {
    torch.raise(refusal);
  }
}

// Without peer access, only the peer call can copy mapped memory between GPUs.
int arena_torch_memcpy(void*, void* to, int to_device, const void* from, int from_device,
                       size_t size, CUstream_st* stream, bool peers) {
  if (peers || to_device == from_device) return torch.copy(to, from, size, kDeviceToDevice, stream);
  return torch.copy_peer(to, to_device, from, from_device, size, stream);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace arena
