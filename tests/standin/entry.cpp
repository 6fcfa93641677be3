// The exported symbols: cuGetProcAddress, and the controls that tests read.
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include "streams.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int cuGetProcAddress(const char*, void**, int, std::uint64_t);
EXPORT int cuGetProcAddress_v2(const char*, void**, int, std::uint64_t, int*);

namespace standin {
namespace {

struct Forms {
  void* legacy;
  void* per_thread;
};
using Guard = std::lock_guard<std::mutex>;

auto& entries = immortal<std::map<std::string, std::map<int, Forms>>>();
auto& calls = immortal<std::map<std::string, u64>>();
auto& injected = immortal<std::map<std::string, std::deque<int>>>();
auto& violations = immortal<std::vector<std::string>>();

bool is_sticky(int code) {
  constexpr int kSticky[] = {226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911};
  return std::count(std::begin(kSticky), std::end(kSticky), code);
}

void check_needs(const Signature& signature) {
  const auto needs = [&](unsigned what) { return (signature.needs & what) == what; };
  Process& state = process();
  require(!this_thread().in_host_function, "called from a host function", kNotPermitted);
  if (needs(kInit)) {
    require(!state.forked, "called in a child forked after cuInit", kNotInitialized);
    require(state.initialized, "called before cuInit", kNotInitialized);
  }
  if (needs(kHealthy)) {
    const std::string& fault_file = settings().fault_file;
    if (!fault_file.empty() && access(fault_file.c_str(), F_OK) == 0) {
      state.sticky = kIllegalAddress;
    }
    if (state.sticky) fail(state.sticky);
  }
  if (needs(kContext)) current_device();
  if (signature.feature && disabled(signature.feature)) fail(kNotSupported);
  if (needs(kUnsafe)) check_unsafe_call();
}

void fail_if_injected(const char* name) {
  const auto found = injected.find(name);
  if (found == injected.end()) return;
  const int code = found->second.front();
  found->second.pop_front();
  if (found->second.empty()) injected.erase(found);
  if (is_sticky(code)) process().sticky = code;
  fail(code);
}

void define_everything() {
  define_devices();
  define_peers();
  define_memory();
  define_transfers();
  define_streams();
  define_capture();
  define_kernels();
  void* const first = reinterpret_cast<void*>(&cuGetProcAddress);
  void* const second = reinterpret_cast<void*>(&cuGetProcAddress_v2);
  publish({"cuGetProcAddress", kNothing, 0, nullptr}, first, first);
  publish({"cuGetProcAddress", kNothing, 12000, nullptr}, second, second);
  pthread_atfork([] { process().mutex.lock(); }, [] { process().mutex.unlock(); },
                 [] {
                   process().forked = process().initialized;
                   process().mutex.unlock();
                 });
}

template <class... Args>
int call_by_name(const char* name, Args... args) {
  void* function = nullptr;
  cuGetProcAddress(name, &function, 12000, 0);
  return reinterpret_cast<int (*)(Args...)>(function)(args...);
}

// Valid until this thread's next control call.
const char* lend(std::string text) {
  thread_local std::string kept;
  kept = std::move(text);
  return kept.c_str();
}

}  // namespace

Process& process() {
  static Process& state = immortal<Process>();
  return state;
}

Thread& this_thread() {
  thread_local Thread thread;
  return thread;
}

Handle new_handle() {
  static Handle last = 0x5100'0000'0000;  // wider than 32 bits, to expose truncation
  return last += 16;
}

void note_violation(const std::string& what) {
  violations.push_back(std::string(this_thread().call) + ": " + what);
  if (const char* log = std::getenv("STANDIN_VIOLATIONS")) {
    std::ofstream(log, std::ios::app) << violations.back() + "\n";
  }
}

void refuse(int code, const std::string& why) {
  note_violation(why + " (" + std::to_string(code) + ")");
  fail(code);
}

void publish(const Signature& signature, void* legacy_form, void* per_thread_form) {
  entries[signature.name][signature.since] = {legacy_form, per_thread_form};
}

int dispatch(const Signature& signature, bool per_thread, const std::function<void()>& body) {
  const Guard guard(process().mutex);
  this_thread().call = signature.name;
  this_thread().per_thread_default = per_thread;
  ++calls[signature.name];
  try {
    check_needs(signature);
    fail_if_injected(signature.name);
    body();
    return kSuccess;
  } catch (const Failure& failure) {
    return failure.code;
  } catch (const std::exception&) {
    return kOutOfMemory;
  }
}

}  // namespace standin

using namespace standin;

EXPORT int cuGetProcAddress_v2(const char* name, void** function, int version,
                               std::uint64_t flags, int* status) {
  static std::once_flag once;
  std::call_once(once, define_everything);
  if (!name || !function || flags > 2) return kInvalidValue;
  *function = nullptr;
  if (const auto found = entries.find(name); found != entries.end()) {
    for (const auto& [since, forms] : found->second) {
      if (since <= version) *function = flags == 2 ? forms.per_thread : forms.legacy;
    }
  }
  // cuda.h: an unknown name is a success with a null pointer.
  if (status) *status = *function ? 0 : 1;
  return kSuccess;
}

EXPORT int cuGetProcAddress(const char* name, void** function, int version, std::uint64_t flags) {
  const int code = cuGetProcAddress_v2(name, function, version, flags, nullptr);
  return code || *function ? code : kNotFound;
}

// Libraries that probe for a driver find these two with dlsym.
EXPORT int cuInit(unsigned flags) { return call_by_name("cuInit", flags); }
EXPORT int cuDriverGetVersion(int* version) { return call_by_name("cuDriverGetVersion", version); }

// NVRTC calls this for the driver's compile cache, without checking that it exists.
EXPORT int cuGetExportTable(const void** table, const void*) {
  *table = nullptr;
  return kNotFound;
}

// For the stand-in runtime, whose kernels belong to no module.
EXPORT int standin_launch(Handle stream) { return call_by_name("cudaLaunchKernel", stream); }

EXPORT u64 standin_calls(const char* name) {
  const Guard guard(process().mutex);
  return calls[name];
}

EXPORT u64 standin_synchronizations() {
  const Guard guard(process().mutex);
  return process().synchronizations;
}

EXPORT u64 standin_pending() {
  const Guard guard(process().mutex);
  return process().pending;
}

EXPORT const char* standin_violations() {
  const Guard guard(process().mutex);
  std::string lines;
  for (const std::string& violation : violations) lines += violation + "\n";
  return lend(lines);
}

EXPORT const char* standin_live_objects() {
  const Guard guard(process().mutex);
  Census census;
  count_memory(census);
  count_streams(census);
  count_graphs(census);
  count_modules(census);
  std::string lines;
  for (const auto& [kind, count] : census) lines += kind + " " + std::to_string(count) + "\n";
  return lend(lines);
}

EXPORT void standin_fail_next(const char* name, int code) {
  const Guard guard(process().mutex);
  injected[name].push_back(code);
}

EXPORT int standin_hold(int held) {
  const Guard guard(process().mutex);
  const bool before = process().held;
  process().held = held;
  return before;
}

EXPORT void standin_drain() {
  const Guard guard(process().mutex);
  drain();
}
