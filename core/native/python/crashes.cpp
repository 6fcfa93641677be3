#include "crashes.h"

#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>

#include "faults/faults.h"

namespace nb = nanobind;

namespace arena {
namespace {

constexpr int kMaxSeconds = 15;
constexpr size_t kStackBytes = 8 << 20;

// A signal handler is given no context, so this state is global.
struct State {
  PyObject* reporter;
  std::atomic<int> threads;  // that have faulted and not gone on
  std::atomic<bool> started;
  Fault first;
  int seconds;
  struct sigaction programs_alarm;
  unsigned programs_seconds;
} state;

thread_local const Fault* current;
thread_local bool repaired;

void* new_stack() {
  return mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
}

// Needs the GIL.
bool call_reporter(const Fault& fault, bool resumable) {
  state.started = true;
  const nb::error_scope propagating;
  try {
    const nb::object is_write =
        fault.access == Fault::kUnknown ? nb::none() : nb::cast(fault.access == Fault::kWrite);
    return nb::handle(state.reporter)(fault.address, is_write, resumable).is(Py_True);
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(state.reporter);
    return false;
  }
}

// The kernel gives this signal to the main thread.
void each_second(int) {
  alarm(1);
  const bool take_over = !state.started && PyGILState_Check();
  if (take_over) call_reporter(state.first, false);
  if (!take_over && ++state.seconds < kMaxSeconds) return;
  signal(state.first.signal, SIG_DFL);
  raise(state.first.signal);
}

void start_watchdog(const Fault& fault) {
  state.first = fault;
  state.started = false;
  state.seconds = 0;
  struct sigaction action = {};
  action.sa_handler = each_second;
  action.sa_flags = SA_NODEFER | SA_RESTART;
  sigaction(SIGALRM, &action, &state.programs_alarm);
  state.programs_seconds = alarm(1);
}

void stop_watchdog() {
  alarm(state.programs_seconds);
  sigaction(SIGALRM, &state.programs_alarm, nullptr);
}

// The handler may be on a small alternate stack, such as faulthandler's, so Python gets its own.
void report_on_new_stack() {
  void* const stack = new_stack();
  if (stack == MAP_FAILED) return;
  ucontext_t handler, python;
  getcontext(&python);
  python.uc_stack = {stack, 0, kStackBytes};
  python.uc_link = &handler;
  void (*const body)() = [] {
    const nb::gil_scoped_acquire gil;
    repaired = call_reporter(*current, true);
  };
  makecontext(&python, body, 0);
  swapcontext(&handler, &python);
  munmap(stack, kStackBytes);
}

bool on_fault(const Fault& fault) {
  if (current || !nb::is_alive() || !Py_IsInitialized()) return false;
  current = &fault;
  repaired = false;
  if (!state.threads++) start_watchdog(fault);
  report_on_new_stack();
  if (!--state.threads) stop_watchdog();
  if (repaired) current = nullptr;  // otherwise the next handler may raise the signal again
  return repaired;
}

}  // namespace

void report_crashes(nb::object reporter) {
  state.reporter = reporter.release().ptr();
  // An overflow of this thread's stack can only be handled on another.
  if (stack_t stack; !sigaltstack(nullptr, &stack) && stack.ss_flags & SS_DISABLE) {
    stack = {new_stack(), 0, kStackBytes};
    if (stack.ss_sp != MAP_FAILED) sigaltstack(&stack, nullptr);
  }
  report_faults(on_fault);
}

}  // namespace arena
