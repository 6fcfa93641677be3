#include "hook.h"

#include <cxxabi.h>
#include <sys/syscall.h>

namespace nb = nanobind;

namespace arena {
namespace {

const Allocator& leased(nb::handle arena) {
  const Allocator* allocator = as_allocator(arena.ptr());
  if (!allocator || !allocator->heap) throw nb::type_error("a hook needs an arena in lease mode");
  return *allocator;
}

bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }

// At shutdown, Python ends a daemon thread that waits for the GIL by unwinding its stack. Unwinding
// through a framework's allocator would abort the process.
template <class Body>
auto sleeping_if_ended(Body body) {
  try {
    return body();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

// PyTorch's own code aborts when it is unwound like that. Without a hook that is a rare race, but a
// hook makes operators longer and waits for the GIL in them. So that thread sleeps too.
void spare_ended_threads() {
  static const std::terminate_handler previous = std::set_terminate([] {
    while (!python_is_running() && !is_main_thread() && !std::current_exception()) pause();
    previous();
  });
}

// An exception from a signal handler, such as KeyboardInterrupt, cannot pass through a framework's
// allocator. It is kept while the allocation goes on, and raised once Python is next in control.
class Interruption {
 public:
  // False if there was one already.
  bool keep(const nb::python_error& error) {
    if (kept_) return false;
    kept_ = nb::borrow(error.value());
    return true;
  }

  ~Interruption() {
    if (!kept_) return;
    if (is_main_thread() && !Py_AddPendingCall(raise, kept_.ptr())) {
      kept_.release();
    } else {
      raise(kept_.release().ptr());
      PyErr_WriteUnraisable(nullptr);
    }
  }

 private:
  static int raise(void* exception) {
    const nb::object error = nb::steal(static_cast<PyObject*>(exception));
    PyErr_SetObject(error.type().ptr(), error.ptr());
    return -1;
  }

  nb::object kept_;
};

}  // namespace

bool python_is_running() { return nb::is_alive() && Py_IsInitialized(); }

bool is_python_thread() { return python_is_running() && PyGILState_GetThisThreadState(); }

Gil::Gil() : state_(sleeping_if_ended([] { return PyGILState_Ensure(); })) {}

Hook::Hook(nb::object arena, nb::object make_room, Space space)
    : arena_(std::move(arena)), make_room_(std::move(make_room)),
      arena_error_(nb::module_::import_("arena_core.errors").attr("ArenaError")),
      owner_(leased(arena_)), space_(space), heap(*owner_.heap) {
  spare_ended_threads();
}

void Hook::locate(Request& request) {
  // A thread that runs no Python, such as PyTorch's for the backward pass, works for one that does.
  request.scope = kAnyScope;
  if (!is_python_thread() || !heap.usable()) return;
  const Gil gil;
  request.site = owner_.site();
  sites_seen_.insert(request.site);
  if (heap.scopes.reclaim_frameworks() && PyEval_GetGlobals()) request.scope = owner_.scope();
}

SiteId Hook::site() const noexcept {
  if (!is_python_thread() || !heap.usable()) return 0;
  const Gil gil;
  return owner_.site();
}

void Hook::attend() const {
  static thread_local bool attending = false;  // an observer may itself make an array
  if (attending || !python_is_running()) return;
  const InPython in_python;
  Interruption interruption;
  attending = true;
  try {
    sleeping_if_ended([&] { owner_.python.collect(arena_); });
  } catch (const nb::python_error& error) {
    if (!error.matches(arena_error_)) interruption.keep(error);  // a step's end raises those again
  }
  attending = false;
}

void Hook::grow(u64 size, Stream stream) {
  if (size > kMaxBlockBytes) throw Refusal{std::to_string(size) + " bytes is too many", true};
  // __del__ methods run during shutdown, on a thread that can still call Python. It cannot grow if
  // a daemon thread was stopped in the middle of growing, since that one holds the locks.
  static std::atomic<int> under_way{0};
  const bool last_thread = nb::is_alive() && is_main_thread() && PyGILState_GetThisThreadState();
  if (!python_is_running() && (!last_thread || under_way)) {
    throw Refusal{"an arena cannot grow while Python is shutting down"};
  }
  const InPython in_python;
  struct UnderWay {
    UnderWay() { ++under_way; }
    ~UnderWay() { --under_way; }
  } const counted;
  Interruption interruption;
  for (;;) {
    try {
      return sleeping_if_ended([&] { make_room_(size, stream); });
    } catch (const nb::python_error& error) {
      if (error.matches(arena_error_) || !python_is_running() || !interruption.keep(error)) {
        throw Refusal{nb::str(error.value()).c_str(), error.matches(PyExc_MemoryError)};
      }
    }
  }
}

u64 Hook::alloc_growing(u64 size, Stream stream) {
  for (;;) {
    grow(size, stream);
    if (const u64 address = try_alloc(size, stream)) return address;  // or another thread was first
  }
}

}  // namespace arena
