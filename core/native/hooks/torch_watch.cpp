// Watches PyTorch's own CUDA allocator. frameworks/torch/watch.py installs this and answers it.
//
// A trace tracker tells the GPU's heap of every block and segment. It runs under the allocator's
// lock, so it never takes the GIL. What needs Python happens before and after that lock, in
// wrappers of the allocator's three allocating functions: naming the call site, and charging new
// segments to the broker's budget.
#include <nanobind/stl/array.h>
#include <sys/eventfd.h>

#include "torch_cuda.h"

namespace nb = nanobind;

namespace arena {
namespace {

// The start of c10's TraceEntry. Each allocation's entry is compared with its request and result.
struct TraceEntry {
  enum Action { kAlloc, kFreeRequested, kFreeCompleted, kMalloc, kFree, kMap, kUnmap } action;
  DeviceIndex device;
  u64 address;
  void* context[2];
  CUstream_st* stream;
  u64 size;
  PoolId pool;
};
using Tracker = std::function<void(const TraceEntry&)>;

// c10::DataPtr. The destructor makes it a type that is returned in memory.
struct DataPtr {
  void* data;
  void (*deleter)(void*);
  void* context;
  std::int8_t device_type, device_index;
  ~DataPtr() {}
};

// The allocator's original functions, and other symbols of PyTorch.
struct : TorchErrors {
  DataPtr (*allocate)(void* allocator, size_t);
  void* (*raw_alloc)(void* allocator, size_t);
  void* (*raw_alloc_with_stream)(void* allocator, size_t, CUstream_st*);
  void (*raw_delete)(void* allocator, void*);
  void (*attach_tracker)(void* allocator, Tracker);
  DeviceIndex (*current_device)();
} torch;

struct Callbacks {
  nb::handle open, charge, trim, make_room, add_stream, misread;
} callbacks;

struct Gpu {
  Hook hook;
  const int alarm;              // an eventfd, which has the listener return the room of segments
  std::atomic<bool> uncharged;  // a segment is new, or the broker has refused one
};

struct {
  std::atomic<Gpu*> gpus[kMaxDevices];  // never destroyed, since tensors outlive the interpreter
  std::atomic<bool> verified, stopped;
  std::once_flag attached;
} state;

// This thread's allocation in progress, and what the tracker has seen of it.
thread_local struct {
  SiteId site;
  Span block;
  Stream stream;
} current;

Gpu* usable_gpu(int device) {
  Gpu* gpu = device < 0 ? nullptr : state.gpus[device].load(std::memory_order_acquire);
  return gpu && gpu->hook.heap.usable() ? gpu : nullptr;
}

void track(const TraceEntry& entry) {
  Gpu* gpu = state.stopped ? nullptr : usable_gpu(entry.device);
  if (!gpu) return;
  Foreign& heap = gpu->hook.heap.foreign;
  const Span span{entry.address, entry.address + entry.size};
  // A CUDA graph uses the blocks of its pool again at each replay, though they have been freed.
  const bool pooled = entry.pool != PoolId{};
  switch (entry.action) {
    case TraceEntry::kAlloc:
      current.block = span;
      current.stream = handle_of(entry.stream);
      return heap.born(span, current.stream, std::exchange(current.site, 0));
    case TraceEntry::kFreeRequested:
      return heap.died(span.begin, pooled);
    case TraceEntry::kFreeCompleted:
      if (state.verified && !pooled) heap.poison_freed(span, handle_of(entry.stream));
      return;
    case TraceEntry::kMalloc:
    case TraceEntry::kMap:
      heap.mapped(span);
      gpu->uncharged = true;
      return;
    case TraceEntry::kFree:
    case TraceEntry::kUnmap:
      heap.unmapped(span);
      eventfd_write(gpu->alarm, 1);
      return;
  }
}

template <class... Args>
u64 call(nb::handle callback, Args... args) {
  return call_python([&] { return callback(args...); }, PyExc_Exception);
}

bool is_out_of_memory(const std::exception& error) {
  return torch.error_type && typeid(error) == *torch.error_type;
}

// Returns whether the allocation may stand. If not, it is to be undone and tried once more.
bool charge(Gpu& gpu, int device, bool last_try) {
  if (!gpu.uncharged.load(std::memory_order_relaxed) || !gpu.uncharged.exchange(false)) return true;
  try {
    call(callbacks.charge, device);
    return true;
  } catch (const Refusal& refusal) {
    gpu.uncharged = true;
    if (last_try || !refusal.out_of_memory) throw;
    return false;
  }
}

// Calls `allocate`, which returns the address of the block that PyTorch has placed. Throws Refusal.
template <class Allocate>
void watch(void* allocator, size_t size, Allocate allocate) {
  const int device = torch.current_device();
  if (!usable_gpu(device)) call(callbacks.open, device);
  Gpu* gpu = usable_gpu(device);
  if (!gpu) throw Refusal{"the arena is closed"};
  std::call_once(state.attached, torch.attach_tracker, allocator, Tracker(track));
  for (bool last_try = false;; last_try = true) {
    current = {gpu->hook.caller()};
    void* data;
    try {
      data = allocate();
    } catch (const std::exception& error) {
      // The GPU is full, perhaps of memory that the broker's other clients would give back.
      if (last_try || !is_out_of_memory(error) || !call(callbacks.make_room, device, size)) throw;
      continue;
    }
    const Span block = current.block;
    const Stream stream = current.stream;
    if (block.begin != reinterpret_cast<u64>(data) || block.size() != size) {
      if (!state.stopped.exchange(true)) call(callbacks.misread);
      return;
    }
    state.verified.store(true, std::memory_order_relaxed);
    const auto undo = [&] {
      torch.raw_delete(allocator, data);
      call(callbacks.trim, device);
    };
    try {
      if (charge(*gpu, device, last_try)) {
        while (!gpu->hook.heap.foreign.poison_new(block, stream)) {
          call(callbacks.add_stream, device, stream);
        }
        return gpu->hook.attend();
      }
    } catch (const Refusal&) {
      undo();
      throw;
    }
    undo();
  }
}

template <class Allocate>
void watch_or_raise(void* allocator, size_t size, Allocate allocate) {
  if (!size || state.stopped || !python_is_running()) return void(allocate());
  try {
    watch(allocator, size, allocate);
  } catch (const Refusal& refusal) {
    torch.raise(refusal);
  }
}

DataPtr allocate(void* allocator, size_t size) {
  DataPtr result{};
  watch_or_raise(allocator, size, [&] { return (result = torch.allocate(allocator, size)).data; });
  return result;
}

void* raw_alloc(void* allocator, size_t size) {
  void* data;
  watch_or_raise(allocator, size, [&] { return data = torch.raw_alloc(allocator, size); });
  return data;
}

void* raw_alloc_with_stream(void* allocator, size_t size, CUstream_st* stream) {
  void* data;
  watch_or_raise(allocator, size,
                 [&] { return data = torch.raw_alloc_with_stream(allocator, size, stream); });
  return data;
}

// A daemon thread that Python stopped inside a callback would keep the locks that finalizers need.
void stop_watching(void*) noexcept {
  state.stopped = true;
  wait_for_python_calls();
}

nb::tuple connect_torch_watch(nb::dict symbols, std::array<nb::object, 6> given) {
#define FIND(name) torch.name = decltype(torch.name)(nb::cast<u64>(symbols[#name]))
  FIND(construct_error), FIND(error_type), FIND(allocate), FIND(raw_alloc);
  FIND(raw_alloc_with_stream), FIND(raw_delete), FIND(attach_tracker), FIND(current_device);
#undef FIND
  callbacks = std::apply([](auto&... each) { return Callbacks{each.release()...}; }, given);
  nb::dict wrappers;
  wrappers["allocate"] = u64(allocate);
  wrappers["raw_alloc"] = u64(raw_alloc);
  wrappers["raw_alloc_with_stream"] = u64(raw_alloc_with_stream);
  return nb::make_tuple(wrappers, nb::capsule(&state, stop_watching));
}

}  // namespace

void bind_torch_watch(nb::module_& module) {
  module.def("connect_torch_watch", connect_torch_watch);
  module.def("watch_torch", [](int device, nb::object arena, int alarm) {
    auto& gpu = state.gpus[checked_device(device)];
    gpu = new Gpu{{std::move(arena), nb::none(), Space::kShared}, alarm, false};
  });
  module.def("watched_bytes", [](int device) {
    Gpu* gpu = usable_gpu(checked_device(device));
    return gpu ? gpu->hook.heap.foreign.bytes() : 0;
  });
}

}  // namespace arena
