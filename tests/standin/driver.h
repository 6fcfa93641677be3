// What the parts of the stand-in driver share.
//
// One mutex guards all state. Every entry point holds it, and gives it up only while waiting for
// a host function. Entry points report errors by throwing; `Entry` turns that into a CUresult.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace standin {

using u64 = unsigned long long;
using Handle = std::uintptr_t;  // any opaque CUDA handle

enum Code : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kPeerAccessUnsupported = 217,
  kOperatingSystem = 304,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kPeerAccessAlreadyEnabled = 704,
  kPeerAccessNotEnabled = 705,
  kContextDestroyed = 709,
  kNotPermitted = 800,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
  kCaptureMerge = 902,
  kCaptureUnmatched = 903,
  kCaptureUnjoined = 904,
  kCaptureIsolation = 905,
  kCaptureImplicit = 906,
  kCapturedEvent = 907,
  kCaptureWrongThread = 908,
};

// ---- Calls and errors (entry.cpp)

struct Failure {
  int code;
};

// An outcome that a correct program can meet.
[[noreturn]] inline void fail(int code) { throw Failure{code}; }
// An outcome that only a wrong program meets, so it is also listed as a violation.
[[noreturn]] void refuse(int code, const std::string& why);
void note_violation(const std::string& what);
inline void require(bool condition, const char* why, int code = kInvalidValue) {
  if (!condition) refuse(code, why);
}
template <class T>
T& out(T* pointer) {
  require(pointer, "null pointer argument");
  return *pointer;
}

struct Process {
  std::mutex mutex;
  bool initialized = false;
  bool forked = false;  // CUDA is unusable in a child forked after cuInit
  bool held = false;    // queries make no progress
  int sticky = kSuccess;
  u64 synchronizations = 0;
  u64 pending = 0;
};
Process& process();

struct Thread {
  const char* call = "";
  bool per_thread_default = false;  // what stream 0 means in the current call
  bool in_host_function = false;
};
Thread& this_thread();

// Handles are never reused, so a stale one is always recognised.
Handle new_handle();

// State outlives static destructors, because other threads may call in while the process exits.
template <class T>
T& immortal() {
  return *new T();
}

template <class Table>
auto& lookup(Table& table, Handle handle, const char* why, int code = kInvalidHandle) {
  const auto found = table.find(handle);
  require(found != table.end(), why, code);
  return found->second;
}

template <class Table, class Predicate>
void erase_where(Table& table, Predicate doomed) {
  for (auto it = table.begin(); it != table.end();) {
    it = doomed(it->second) ? table.erase(it) : std::next(it);
  }
}

// What is checked before an entry point's body runs.
enum Needs : unsigned {
  kNothing = 0,
  kInit = 1,
  kHealthy = 2 | kInit,     // no sticky error
  kContext = 4 | kHealthy,  // a current context
  kUnsafe = 8,              // "potentially unsafe" during stream capture
};

struct Signature {
  const char* name;
  unsigned needs;
  int since;            // the lowest version for which cuGetProcAddress gives this form
  const char* feature;  // the STANDIN_DISABLE word that switches it off, if any
};
int dispatch(const Signature&, bool per_thread_default, const std::function<void()>& body);
void publish(const Signature&, void* legacy_form, void* per_thread_form);

template <auto Body>
struct Entry;

template <class... Args, void (*Body)(Args...)>
struct Entry<Body> {
  static inline Signature signature;

  template <bool PerThread>
  static int call(Args... args) {
    return dispatch(signature, PerThread, [&] { Body(args...); });
  }
};

template <auto Body>
void define(const char* name, unsigned needs, const char* feature = nullptr, int since = 0) {
  using E = Entry<Body>;
  E::signature = {name, needs, since, feature};
  publish(E::signature, reinterpret_cast<void*>(&E::template call<false>),
          reinterpret_cast<void*>(&E::template call<true>));
}

void define_devices();
void define_peers();
void define_memory();
void define_transfers();
void define_streams();
void define_capture();
void define_kernels();

using Census = std::map<std::string, u64>;
void count_memory(Census&);
void count_streams(Census&);
void count_graphs(Census&);
void count_modules(Census&);

// ---- Devices and contexts (devices.cpp). Only primary contexts exist: one per device ordinal.

struct Settings {
  std::vector<int> visible;  // the physical index of each ordinal
  u64 memory;
  u64 seed;
  bool integrated;
  std::string disabled;
  std::string fault_file;
  std::string ledger;
};
const Settings& settings();
bool disabled(const char* feature);
void check_device(int device);
int current_device();
Handle context_of(int device);
int device_of(Handle context);

// Releasing a primary context for the last time destroys what it owns.
void reset_memory(int device);
void reset_streams(int device);
void reset_modules(int device);
void reset_peers(int device);

// ---- Peer access (peers.cpp)

bool can_be_peers(int device, int peer);
// This covers the peer's plain allocations. Mapped memory needs cuMemSetAccess instead.
bool peer_access_enabled(int device, int peer);

// ---- Memory (memory.cpp)

void join_ledger();

enum class Place { kPageable, kPinned, kDevice };
Place place_of(u64 address);
// The device whose memory holds the address, or `fallback` if there is none.
int owner_of(u64 address, int fallback);

// Device memory is inaccessible to the CPU except under a Window, so host code that dereferences
// a device pointer crashes as it would beside a GPU.
class Window {
 public:
  // A copy reaches another device's plain allocations without peer access, through the host.
  enum Engine { kKernel, kCopy };

  explicit Window(int device, Engine engine = kKernel) : device_(device), engine_(engine) {}
  Window(const Window&) = delete;
  ~Window();
  // Throws kIllegalAddress unless the device may use the whole range in that way.
  void open(u64 address, u64 size, bool write);
  bool writable(u64 address, u64 size) const;

 private:
  int device_;
  Engine engine_;
  std::vector<std::pair<u64, u64>> opened_;
};

}  // namespace standin
