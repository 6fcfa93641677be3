#include "hook.h"

#include <sys/syscall.h>

namespace nb = nanobind;

namespace arena {
namespace {

const Allocator& leased(nb::handle arena) {
  const Allocator* allocator = as_allocator(arena.ptr());
  if (!allocator || !allocator->heap) throw nb::type_error("a hook needs an arena in lease mode");
  return *allocator;
}

bool is_python_thread() { return python_is_running() && PyGILState_GetThisThreadState(); }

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
    const bool main_thread = syscall(SYS_gettid) == getpid();
    if (main_thread && !Py_AddPendingCall(raise, kept_.ptr())) {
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

bool is_arena_error(const nb::python_error& error) {
  return error.matches(nb::module_::import_("arena_core.errors").attr("ArenaError"));
}

}  // namespace

bool python_is_running() { return nb::is_alive() && Py_IsInitialized(); }

Hook::Hook(nb::object arena, nb::object make_room, Space space)
    : arena_(std::move(arena)), make_room_(std::move(make_room)), owner_(leased(arena_)),
      space_(space), heap(*owner_.heap) {}

void Hook::locate(Request& request) const {
  // A thread that runs no Python, such as PyTorch's for the backward pass, works for one that does.
  request.scope = kAnyScope;
  if (!is_python_thread() || !heap.usable()) return;
  const nb::gil_scoped_acquire gil;
  request.site = owner_.site();
  if (heap.reclaims_frameworks() && PyEval_GetGlobals()) request.scope = owner_.scope();
}

SiteId Hook::site() const noexcept {
  if (!is_python_thread() || !heap.usable()) return 0;
  const nb::gil_scoped_acquire gil;
  return owner_.site();
}

void Hook::attend() const {
  static thread_local bool attending = false;  // an observer may itself make an array
  if (attending || !python_is_running()) return;
  const InPython in_python;
  Interruption interruption;
  attending = true;
  try {
    arena_.attr("_collect")();
  } catch (const nb::python_error& error) {
    if (!is_arena_error(error)) interruption.keep(error);  // the step's end meets the others again
  }
  attending = false;
}

u64 Hook::alloc_growing(u64 size, Stream stream) {
  if (size > kMaxBlockBytes) throw Refusal{std::to_string(size) + " bytes is too many", true};
  if (!python_is_running()) throw Refusal{"an arena cannot grow while Python is shutting down"};
  const InPython in_python;
  Interruption interruption;
  for (;;) {
    try {
      make_room_(size, stream);
    } catch (const nb::python_error& error) {
      if (is_arena_error(error) || !interruption.keep(error)) {
        throw Refusal{nb::str(error.value()).c_str(), error.matches(PyExc_MemoryError)};
      }
    }
    if (const u64 address = try_alloc(size, stream)) return address;  // or another thread was first
  }
}

}  // namespace arena
