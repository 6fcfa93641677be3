// Python's own C handler only marks a signal, and the interpreter runs the program's handler at its
// next check. `on_signal` takes that C handler's place, and calls it once the call is over. The
// program's handlers stay as they are, so signal.getsignal() shows no change.
#include "interrupts.h"

#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>

#include <atomic>

#include "objects.h"

namespace nb = nanobind;

namespace arena {
namespace {

// The signals whose handlers stop work. PyTorch's DataLoader raises from its handler of SIGCHLD.
constexpr int kSignals[] = {SIGINT,  SIGTERM, SIGALRM, SIGHUP, SIGQUIT,
                            SIGUSR1, SIGUSR2, SIGCHLD, SIGXCPU};
constexpr time_t kLimitSeconds = 1;
constexpr u64 kSecond = 1'000'000'000;

struct Signal {
  std::atomic<u64> due;  // when it stops waiting, in nanoseconds, or 0 if it is not waiting
  timer_t timer;         // sends it again at that time, which also ends a blocking system call
  bool has_timer;
};

// A signal handler is given no context, so this state is global.
Signal signals[NSIG];
std::atomic<bool> deferring;
std::atomic<u64> timed;  // a bit for each signal whose timer may be running
void (*pythons_handler)(int);

// Only the main thread uses these.
int depth;
PyObject* early;  // what a handler raised for a signal that came just before the call
nb::handle get_handler, set_handler, wrapped_name;

thread_local enum { kUnknown, kMain, kOther } role;

bool is_main_thread() {
  if (role == kUnknown) role = syscall(SYS_gettid) == getpid() ? kMain : kOther;
  return role == kMain;
}

u64 now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

void set_timer(const Signal& signal, time_t seconds) {
  const itimerspec once = {{}, {seconds, 0}};
  timer_settime(signal.timer, 0, &once, nullptr);
}

void on_signal(int number) {
  const int saved = errno;
  Signal& signal = signals[number];
  const u64 due = signal.due;
  if (!deferring || !signal.has_timer || (due && now() >= due)) {
    signal.due = 0;
    pythons_handler(number);
  } else if (!due) {
    signal.due = now() + kLimitSeconds * kSecond;
    set_timer(signal, kLimitSeconds);
    timed |= u64{1} << number;
  }
  errno = saved;
}

// Takes the exception that is set, to raise it after the call.
void keep_exception() {
  const nb::python_error error;
  Py_XSETREF(early, error.value().inc_ref().ptr());
}

// Python does not export its C handler, so this has it installed for a moment.
void find_pythons_handler(int number, nb::handle programs_handler) {
  struct sigaction before, pythons;
  sigaction(number, nullptr, &before);
  if (nb::steal(PyObject_CallFunction(set_handler.ptr(), "iO", number, programs_handler.ptr()))) {
    sigaction(number, &before, &pythons);
    pythons_handler = pythons.sa_handler;
  } else if (PyErr_ExceptionMatches(PyExc_ValueError)) {  // Python was started on another thread
    PyErr_Clear();
    role = kOther;
  } else {
    keep_exception();
  }
}

// Each signal.signal() puts Python's C handler back. A library's own C handler is left alone, since
// it may pass signals on to this one, or put this one back later.
void intercept(int number) {
  const nb::object handler = get_handler(number);
  if (!PyCallable_Check(handler.ptr())) return;
  if (!pythons_handler) find_pythons_handler(number, handler);
  struct sigaction action;
  sigaction(number, nullptr, &action);
  if (pythons_handler && action.sa_handler == pythons_handler) {
    action.sa_handler = on_signal;
    sigaction(number, &action, nullptr);
  }
  if (Signal& signal = signals[number]; !signal.has_timer) {
    sigevent event = {};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = number;
    event._sigev_un._tid = getpid();
    signal.has_timer = !timer_create(CLOCK_MONOTONIC, &event, &signal.timer);
  }
}

// A profiler's or a debugger's function can raise at any point too, so its exception also waits.
template <Py_tracefunc PyThreadState::*kField>
struct Observer {
  static inline Py_tracefunc original;

  static int call(PyObject* self, PyFrameObject* frame, int event, PyObject* argument) {
    if (original(self, frame, event, argument)) keep_exception();
    return 0;
  }
  static void cover(PyThreadState& thread) {
    if (thread.*kField && thread.*kField != call) original = std::exchange(thread.*kField, call);
  }
  static void uncover(PyThreadState& thread) {
    if (thread.*kField == call) thread.*kField = original;
  }
};
using Profiler = Observer<&PyThreadState::c_profilefunc>;
using Tracer = Observer<&PyThreadState::c_tracefunc>;

void defer(int levels) {
  if (std::exchange(depth, depth + levels)) return;
  deferring = true;
  Profiler::cover(*PyThreadState_Get());
  Tracer::cover(*PyThreadState_Get());
  for (const int number : kSignals) intercept(number);
  while (Py_MakePendingCalls() < 0) keep_exception();
}

void deliver(int levels) {
  if ((depth -= levels)) return;
  deferring = false;
  Profiler::uncover(*PyThreadState_Get());
  Tracer::uncover(*PyThreadState_Get());
  if (early) raise_later(std::exchange(early, nullptr));
  if (!timed) return;
  const u64 waiting = timed.exchange(0);
  for (const int number : kSignals) {
    if (!(waiting >> number & 1)) continue;
    set_timer(signals[number], 0);
    if (signals[number].due.exchange(0)) pythons_handler(number);
  }
}

// A child inherits neither timers nor signals, and the thread that forked is its main thread.
void forked() {
  for (Signal& signal : signals) {
    signal.due = 0;
    signal.has_timer = false;
  }
  timed = 0;
  early = nullptr;
  if (role != kMain) depth = 0;
  deferring = depth > 0;
  role = kMain;
}

// The caller drops a call's arguments before it looks for signals. That can run a finalizer or a
// weak reference's callback, where the handler would run and its exception would be discarded.
void keep_past_handlers(PyObject* args) {
  const auto drop = [](void* kept) {
    Py_DECREF(static_cast<PyObject*>(kept));
    return 0;
  };
  if (!Py_AddPendingCall(drop, args)) Py_INCREF(args);
}

PyObject* call_uninterrupted(PyObject* self, PyObject* args, PyObject* keywords) {
  return guarded([&] {
    const nb::object function = nb::getattr(self, wrapped_name);
    PyObject* result;
    bool waiting;
    {
      const SignalsDeferred deferred;
      result = sleeping_if_ended([&] { return PyObject_Call(function.ptr(), args, keywords); });
      waiting = is_main_thread() && depth == 1 && (timed || early);
    }
    if (waiting) keep_past_handlers(args);
    return result;
  });
}

PyObject* bind_to_instance(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

nb::object interruptible(nb::handle wait, const nb::args& args, const nb::kwargs& keywords) {
  const int levels = is_main_thread() ? depth : 0;
  if (levels) deliver(levels);
  PyObject* result = sleeping_if_ended([&] {
    const bool raised = levels && Py_MakePendingCalls() < 0;
    return raised ? nullptr : PyObject_Call(wait.ptr(), args.ptr(), keywords.ptr());
  });
  if (levels) {
    const nb::error_scope propagating;
    defer(levels);
  }
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

int raise_exception(void* exception) {
  const nb::object error = nb::steal(static_cast<PyObject*>(exception));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  return -1;
}

}  // namespace

SignalsDeferred::SignalsDeferred() : main_(is_main_thread()) {
  if (main_) defer(1);
}

SignalsDeferred::~SignalsDeferred() {
  if (main_) deliver(1);
}

void raise_later(PyObject* exception) {
  if (is_main_thread() && !Py_AddPendingCall(raise_exception, exception)) return;
  const nb::error_scope propagating;
  raise_exception(exception);
  PyErr_WriteUnraisable(nullptr);
}

void bind_interrupts(nb::module_& module) {
  const nb::module_ native_signal = nb::module_::import_("_signal");
  get_handler = nb::object(native_signal.attr("getsignal")).release();
  set_handler = nb::object(native_signal.attr("signal")).release();
  wrapped_name = PyUnicode_InternFromString("__wrapped__");
  pthread_atfork(nullptr, nullptr, forked);

  PyType_Slot slots[] = {
      slot(Py_tp_call, call_uninterrupted), slot(Py_tp_descr_get, bind_to_instance), {}};
  add_type(module, "Uninterrupted",
           {"arena_core._native.Uninterrupted", sizeof(PyObject), 0,
            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots});
  module.def("interruptible", interruptible);
}

}  // namespace arena
