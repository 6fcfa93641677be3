#include "hook.h"

#include <sys/syscall.h>

#include <thread>

#include "python/interrupts.h"

namespace nb = nanobind;

namespace arena {
namespace {

const Allocator& leased(nb::handle arena) {
  const Allocator* allocator = as_allocator(arena.ptr());
  if (!allocator || !allocator->heap) throw nb::type_error("a hook needs an arena in lease mode");
  return *allocator;
}

bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }

// PyTorch's own code aborts when a daemon thread is unwound (shutdown.h). Without a hook that is a
// rare race, but a hook makes operators longer and waits for the GIL in them. So it sleeps too.
void sleep_instead_of_aborting() {
  static const std::terminate_handler previous = std::set_terminate([] {
    while (!python_is_running() && !is_main_thread() && !std::current_exception()) pause();
    previous();
  });
}

std::atomic<int> python_calls;          // in progress on all threads
thread_local int growths, collections;  // in progress on this thread

template <class Number>
struct Counted {
  explicit Counted(Number& count) : count(count) { ++count; }
  ~Counted() { --count; }
  Number& count;
};

}  // namespace

bool python_is_running() { return nb::is_alive() && Py_IsInitialized(); }

bool is_python_thread() { return python_is_running() && PyGILState_GetThisThreadState(); }

Gil::Gil() : state_(sleeping_if_ended([] { return PyGILState_Ensure(); })) {}

u64 call_python(const std::function<nb::object()>& call, nb::handle expected) {
  if (!python_is_running()) throw Refusal{"Python is shutting down"};
  const Counted counted(python_calls);
  const Gil gil;
  const nb::error_scope propagating;  // a free may happen while an exception is being raised
  const SignalsDeferred deferred;
  try {
    const nb::object result = sleeping_if_ended([&] { return call(); });
    return nb::isinstance<nb::int_>(result) ? nb::cast<u64>(result) : 0;
  } catch (const nb::python_error& error) {
    if (error.matches(expected)) {
      throw Refusal{nb::str(error.value()).c_str(), error.matches(PyExc_MemoryError)};
    }
    raise_later(error.value().inc_ref().ptr());
    throw Refusal{"interrupted", false, true};
  }
}

void wait_for_python_calls() {
  const nb::gil_scoped_release released;
  for (int waited = 0; python_calls && waited < 5000; ++waited) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

Hook::Hook(nb::object arena, nb::object make_room, Space space, bool announces_captures)
    : arena_(std::move(arena)),
      make_room_(std::move(make_room)),
      arena_error_(nb::module_::import_("arena_core.errors").attr("ArenaError")),
      owner_(leased(arena_)),
      space_(space),
      announces_captures_(announces_captures),
      heap(*owner_.heap) {
  sleep_instead_of_aborting();
}

void Hook::locate(Request& request) {
  // A thread that runs no Python, such as PyTorch's for the backward pass, works for one that does.
  request.scope = kAnyScope;
  if (!is_python_thread() || !heap.usable()) return;
  const Gil gil;
  request.site = owner_.site();
  if (heap.scopes.reclaim_frameworks() && PyEval_GetGlobals()) request.scope = owner_.scope();
}

SiteId Hook::site() const noexcept {
  if (!is_python_thread() || !heap.usable()) return 0;
  const Gil gil;
  return owner_.site();
}

void Hook::collect_findings() const {
  if (collections) return;  // an observer may itself make an array
  const Counted counted(collections);
  try {
    call_python([&] { return owner_.python.collect(arena_); }, arena_error_);
  } catch (const Refusal&) {  // the end of a step raises findings again
  }
}

void Hook::grow(u64 size, Stream stream) {
  if (size > kMaxBlockBytes) throw Refusal{std::to_string(size) + " bytes is too many", true};
  const Counted counted(growths);
  call_python([&] { return make_room_(size, stream); }, arena_error_);
}

u64 Hook::alloc_on_host(u64 size, const std::function<bool()>& grow_elsewhere, Contents contents) {
  const auto serving = [&] { return heap.usable() && python_is_running(); };
  for (;;) {
    const u64 address = try_alloc(size, kCpuStream, !grow_elsewhere, contents);
    if (address || growths || !serving()) return address;
    try {
      if (!grow_elsewhere) {
        grow(size, kCpuStream);
      } else if (!grow_elsewhere()) {
        return 0;
      }
    } catch (const Refusal& refusal) {
      if (refusal.interrupted) return 0;  // a refusal would be raised in the interrupt's place
      if (serving()) throw;
    }
  }
}

}  // namespace arena
