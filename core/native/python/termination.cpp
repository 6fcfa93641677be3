// A time limit for Python's SIGTERM handler.
//
// That handler runs only when the main thread is back in the interpreter. One that is stuck in a
// collective or a native loop never is, and SIGTERM must end such a process all the same.
#include <signal.h>
#include <time.h>

#include <atomic>

#include "objects.h"

namespace arena {
namespace {

// A signal handler gets no context, so this state is global.
struct sigaction python_action;
timer_t timer;
itimerspec limit;
std::atomic<bool> counting;

// A scheduler and a launcher may each send SIGTERM, so a repeat does not cut the time short.
void on_sigterm(int number, siginfo_t* info, void*) {
  if (info && info->si_code == SI_TIMER) {
    signal(number, SIG_DFL);
    raise(number);
  } else if (!counting.exchange(true)) {
    timer_settime(timer, 0, &limit, nullptr);
    python_action.sa_handler(number);
  }
}

// Call it straight after signal.signal(SIGTERM, handler). The next such call undoes it.
void limit_sigterm_handler(int seconds) {
  sigevent event = {};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGTERM;
  if (timer_create(CLOCK_MONOTONIC, &event, &timer)) return;  // out of timers: there is no limit
  limit.it_value.tv_sec = seconds;
  counting = false;
  sigaction(SIGTERM, nullptr, &python_action);
  struct sigaction action = python_action;
  action.sa_sigaction = on_sigterm;
  action.sa_flags |= SA_SIGINFO;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace

void bind_termination(nanobind::module_& module) {
  module.def("limit_sigterm_handler", limit_sigterm_handler);
}

}  // namespace arena
