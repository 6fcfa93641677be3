// PyTorch's CPU allocator, over private pages. It needs none of PyTorch's headers.
//
// c10::SetCPUAllocator would miss torch.UntypedStorage, and so copy.deepcopy, which ask for the
// default allocator by name. Instead the default allocator's own object gets a new virtual table,
// with two entries replaced. That is never undone, since tensors may outlive any arena.
// PyTorch's original functions serve outside use("torch"), and wherever the arena cannot.
#include <dlfcn.h>
#include <link.h>
#include <nanobind/stl/string.h>
#include <sys/syscall.h>

#include <chrono>
#include <future>
#include <thread>

#include "hook.h"

namespace nb = nanobind;
using namespace std::chrono_literals;

namespace arena {
namespace {

using Deleter = void (*)(void*);

// c10::DataPtr under libstdc++. The destructor makes it a type that is returned in memory.
struct DataPtr {
  void* data;
  Deleter deleter;
  void* context;
  std::int8_t device_type = 0, device_index = -1;
  ~DataPtr() {}
};

// The virtual table of c10::DefaultCPUAllocator. An object points at `destructors`.
struct VirtualTable {
  std::ptrdiff_t offset_to_top;
  const void* type;
  const void* destructors[2];
  DataPtr (*allocate)(void* self, size_t size);
  const void* is_simple_data_ptr;
  Deleter (*raw_deleter)(void* self);
  const void* copy_data;
};

// The start of c10::GeneratorImpl. It is read only to see which thread holds the mutex.
struct Generator {
  const void* virtual_table;
  u64 reference_counts;
  pthread_mutex_t mutex;
};

// An arena that serves, or that still holds tensors. Lookups take no lock, so an entry is never
// freed. It lets go of its arena when the last reference goes, and can then be used for another.
class Entry {
 public:
  explicit Entry(Entry* older) : older(older) {}

  // False if the entry has no arena.
  bool retain() {
    u64 count = references_.load(std::memory_order_relaxed);
    while (count && !references_.compare_exchange_weak(count, count + 1)) continue;
    return count;
  }

  void release() {
    if (--references_ || !python_is_running()) return;
    Py_AddPendingCall([](void* self) { return static_cast<Entry*>(self)->hook.reset(), 0; }, this);
  }

  // Needs the GIL, and gives the caller the first reference.
  void open(nb::object arena, nb::object make_room) {
    hook = std::make_unique<Hook>(std::move(arena), std::move(make_room), Space::kPrivate);
    references_ = 1;
  }

  std::unique_ptr<Hook> hook;
  Entry* const older;

 private:
  std::atomic<u64> references_{0};  // one while it serves, and one for each tensor and each lookup
};

using Reference = std::unique_ptr<Entry, void (*)(Entry*)>;

Reference refer_to(Entry* entry) {
  return {entry && entry->retain() ? entry : nullptr, [](Entry* each) { each->release(); }};
}

// PyTorch passes a deleter no context, so this state is global.
struct State {
  VirtualTable stock, replaced;
  Deleter stock_free;
  void* profiler;  // c10::ProfiledCPUMemoryReporter, and its methods
  void (*report_new)(void* profiler, void* pointer, size_t size);
  void (*report_delete)(void* profiler, void* pointer);
  void (*report_refusal)(void* profiler, size_t size);
  const Generator* default_generator;
  std::atomic<Entry*> newest, serving;
  std::atomic<int> stalled_threads;  // that grow_on_another_thread gave up on, and that still run
} state;

// A thread with no Python must not wait for the GIL without limit: a C++ extension may hold the GIL
// while it waits for its intra-op threads. So another thread grows the arena. If that takes too
// long this returns false, and the room is there for next time.
bool grow_on_another_thread(Entry& entry, u64 size) {
  constexpr auto kWaitForGil = 250ms, kWaitForBroker = 30'000ms;
  if (state.stalled_threads) return false;
  struct Job {
    std::promise<void> has_gil;
    std::atomic<bool> settled{false};  // set by whichever thread finishes or gives up first
  };
  const auto job = std::make_shared<Job>();
  const std::future<void> has_gil = job->has_gil.get_future();
  std::packaged_task<void()> task([job, size, held = refer_to(&entry)] {
    struct Settle {
      Job& job;
      ~Settle() { state.stalled_threads -= job.settled.exchange(true); }
    } const settle{*job};
    const Gil gil;
    job->has_gil.set_value();
    held->hook->grow(size, kCpuStream);
  });
  std::future<void> grown = task.get_future();
  std::thread(std::move(task)).detach();
  if (has_gil.wait_for(kWaitForGil) == std::future_status::ready) grown.wait_for(kWaitForBroker);
  if (!job->settled.exchange(true)) {
    ++state.stalled_threads;
    return false;
  }
  grown.get();
  return true;
}

// torch.multinomial allocates and frees under the generator's lock. torch.get_rng_state and
// manual_seed wait for that lock with the GIL held, so its owner must not wait for the GIL.
bool holds_generator_lock() {
  const pthread_mutex_t& mutex = state.default_generator->mutex;
  const int owner = __atomic_load_n(&mutex.__data.__owner, __ATOMIC_RELAXED);
  return owner && owner == syscall(SYS_gettid);
}

bool may_wait_for_gil() { return is_python_thread() && !holds_generator_lock(); }

// 0 if PyTorch's own allocator is to serve this one. Throws Refusal.
u64 place(Entry& entry, u64 size) {
  if (may_wait_for_gil()) return entry.hook->alloc_on_host(size);
  // Growth needs the GIL on whichever thread it runs, so the generator's owner does not wait for
  // it.
  return entry.hook->alloc_on_host(
      size, [&] { return !holds_generator_lock() && grow_on_another_thread(entry, size); });
}

// oneDNN frees through this whatever it was given, so any address may come here.
void deallocate(void* pointer) {
  if (!pointer) return;
  state.report_delete(state.profiler, pointer);
  const u64 address = reinterpret_cast<u64>(pointer);
  const bool gil_is_safe = may_wait_for_gil();
  for (Entry* entry = state.newest; entry; entry = entry->older) {
    const Reference held = refer_to(entry);
    if (held && held->hook->free(address, gil_is_safe)) return held->release();
  }
  state.stock_free(pointer);
}

DataPtr allocate(void* self, size_t size) {
  Reference held = refer_to(size && size <= kMaxBlockBytes ? state.serving.load() : nullptr);
  try {
    if (void* data = held ? reinterpret_cast<void*>(place(*held, size)) : nullptr) {
      held.release();  // the reference is now the tensor's
      state.report_new(state.profiler, data, size);
      return {data, deallocate, data};
    }
  } catch (const Refusal& refusal) {
    state.report_refusal(state.profiler, size);
    throw std::runtime_error(refusal.message);
  }
  return state.stock.allocate(self, size);
}

template <class Pointer>
Pointer find(void* library, const char* symbol) {
  if (void* found = dlsym(library, symbol)) return reinterpret_cast<Pointer>(found);
  throw std::runtime_error(std::string("libc10 has no ") + symbol);
}

void require(bool holds, const char* otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

size_t symbol_size(const void* address) {
  Dl_info where;
  void* symbol = nullptr;
  dladdr1(address, &where, &symbol, RTLD_DL_SYMENT);
  return symbol ? static_cast<const ElfW(Sym)*>(symbol)->st_size : 0;
}

// Changes nothing unless this PyTorch has the layout that is declared above.
void install_torch_cpu(const std::string& path, u64 default_generator) {
  void* c10 = dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD);
  require(c10, "libc10.so is not loaded");
  using Getter = void* (*)();
  void* allocator = find<Getter>(c10, "_ZN3c1022GetDefaultCPUAllocatorEv")();
  const auto* table = find<const VirtualTable*>(c10, "_ZTVN3c1019DefaultCPUAllocatorE");
  auto& table_pointer = *static_cast<std::atomic<const void*>*>(allocator);
  require(find<Getter>(c10, "_ZN3c1015GetCPUAllocatorEv")() == allocator &&
              table_pointer == table->destructors,
          "another library has replaced it already");
  require(symbol_size(table) == sizeof(VirtualTable) &&
              table->is_simple_data_ptr ==
                  dlsym(c10, "_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE"),
          "c10::Allocator has other virtual functions than the hook expects");
  const DataPtr sample = table->allocate(allocator, 64);
  require(sample.data && sample.context == sample.data && sample.device_type == 0 &&
              sample.device_index == -1 && sample.deleter == table->raw_deleter(allocator),
          "c10::DataPtr has another layout than the hook expects");
  sample.deleter(sample.context);

  const auto method = [&](auto& pointer, const char* name) {
    const std::string symbol = std::string("_ZN3c1025ProfiledCPUMemoryReporter") + name;
    pointer = find<std::decay_t<decltype(pointer)>>(c10, symbol.c_str());
  };
  method(state.report_new, "3NewEPvm");
  method(state.report_delete, "6DeleteEPv");
  method(state.report_refusal, "11OutOfMemoryEm");
  state.profiler = find<Getter>(c10, "_ZN3c1025profiledCPUMemoryReporterEv")();
  state.stock_free = find<Deleter>(c10, "_ZN3c108free_cpuEPv");
  state.default_generator = reinterpret_cast<const Generator*>(default_generator);
  state.stock = state.replaced = *table;
  state.replaced.allocate = allocate;
  state.replaced.raw_deleter = [](void*) -> Deleter { return deallocate; };
  table_pointer = state.replaced.destructors;
}

Reference entry_of(nb::handle arena) {
  Entry* entry = state.newest;
  while (entry && !(entry->hook && entry->hook->serves(arena) && refer_to(entry))) {
    entry = entry->older;
  }
  return refer_to(entry);
}

void serve_torch_cpu(nb::object arena, nb::object make_room) {
  Entry* entry = entry_of(arena).release();
  if (!entry && !arena.is_none()) {
    for (entry = state.newest; entry && entry->hook;) entry = entry->older;
    if (!entry) state.newest = entry = new Entry(state.newest);
    entry->open(std::move(arena), std::move(make_room));
  }
  if (Entry* previous = state.serving.exchange(entry)) previous->release();
}

}  // namespace

void bind_torch_cpu_hook(nb::module_& module) {
  module.def("install_torch_cpu", install_torch_cpu)
      .def("serve_torch_cpu", serve_torch_cpu, nb::arg().none(), nb::arg().none());
}

}  // namespace arena
