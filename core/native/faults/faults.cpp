#include "faults/faults.h"

#include <pthread.h>
#include <signal.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <map>
#include <mutex>
#include <utility>

namespace arena {
namespace {

// A signal handler is given no context, so this state is global. It is never destroyed.
struct State {
  std::mutex mutex;
  std::map<u64, std::pair<Span, std::string>> ranges;  // by number
  u64 last_number = 0;
  std::atomic<bool (*)(const Fault&)> report{nullptr};
  struct sigaction previous[NSIG] = {};
  bool installed[NSIG] = {};
}& state = *new State;

Fault describe(int signal, const siginfo_t& info, const mcontext_t& machine) {
  Fault fault{signal, 0, Fault::kUnknown};
  // SI_TKILL is a signal that another handler has raised again. Other senders give no address.
  if ((signal != SIGSEGV && signal != SIGBUS) || (info.si_code <= 0 && info.si_code != SI_TKILL)) {
    return fault;
  }
#if defined(__x86_64__)
  constexpr greg_t kPageFault = 14, kWriteBit = 2;
  if (machine.gregs[REG_TRAPNO] == kPageFault) {
    fault.address = machine.gregs[REG_CR2];
    fault.access = machine.gregs[REG_ERR] & kWriteBit ? Fault::kWrite : Fault::kRead;
  }
#elif defined(__aarch64__)
  fault.address = machine.fault_address;
#endif
  if (info.si_code > 0) fault.address = reinterpret_cast<u64>(info.si_addr);
  return fault;
}

void print_name(u64 address) {
  // The wait is bounded, because the faulting thread may be the one that holds the mutex.
  std::unique_lock lock(state.mutex, std::defer_lock);
  for (int tries = 0; !lock.try_lock(); ++tries) {
    if (tries == 1000) return;
    usleep(1000);
  }
  for (auto entry = state.ranges.rbegin(); entry != state.ranges.rend(); ++entry) {
    const auto& [span, line] = entry->second;
    if (address - span.begin >= span.size()) continue;
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
    return;
  }
}

bool is_function(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void on_signal(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const Fault fault = describe(signal, *info, static_cast<ucontext_t*>(context)->uc_mcontext);
  if (fault.address) print_name(fault.address);
  const auto report = state.report.load();
  const bool repaired = report && report(fault);
  errno = saved_errno;
  if (repaired) return;
  const struct sigaction& previous = state.previous[signal];
  if (!is_function(previous)) {
    sigaction(signal, &previous, nullptr);
    if (info->si_code <= 0) raise(signal);  // a real fault happens again by itself
  } else if (previous.sa_flags & SA_SIGINFO) {
    previous.sa_sigaction(signal, info, context);
  } else {
    previous.sa_handler(signal);
  }
}

// A handler that came later leads back here, so it is left in place. If an earlier one has been
// disabled, it has taken this one away with it.
void install(int signal) {
  [[maybe_unused]] static const int registered = pthread_atfork(
      [] { state.mutex.lock(); }, [] { state.mutex.unlock(); }, [] { state.mutex.unlock(); });
  struct sigaction action = {};
  sigaction(signal, nullptr, &action);
  if (std::exchange(state.installed[signal], true) && is_function(action)) return;
  state.previous[signal] = std::exchange(action, {});
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  sigaction(signal, &action, nullptr);
}

}  // namespace

u64 name_range(Span span, std::string sentence) {
  const std::lock_guard lock(state.mutex);
  for (const int signal : {SIGSEGV, SIGBUS}) install(signal);
  state.ranges[++state.last_number] = {span, std::move(sentence) + '\n'};
  return state.last_number;
}

void forget_range(u64 number) {
  const std::lock_guard lock(state.mutex);
  state.ranges.erase(number);
}

void report_faults(bool (*report)(const Fault& fault)) {
  const std::lock_guard lock(state.mutex);
  state.report = report;
  for (const int signal : {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL}) install(signal);
}

}  // namespace arena
