// Keeps daemon threads from aborting the process while Python shuts down.
//
// Python ends such a thread by unwinding its stack when it next asks for the GIL. That aborts the
// process in C++ that catches everything or cannot throw, and elsewhere it drops references without
// the GIL. So native code that takes the GIL or runs Python has the thread sleep there instead.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

namespace arena {

template <class Body>
auto sleeping_if_ended(Body body) {
  try {
    return body();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

class GilReleased {
 public:
  GilReleased() : thread_(PyEval_SaveThread()) {}
  GilReleased(const GilReleased&) = delete;
  ~GilReleased() {
    sleeping_if_ended([&] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* const thread_;
};

using Unlocked = nanobind::call_guard<GilReleased>;

// Returns a function that makes instances of a class that is written in Python.
inline auto python_class(const char* module, const char* name) {
  const nanobind::object type = nanobind::module_::import_(module).attr(name);
  return
      [type](const auto&... fields) { return sleeping_if_ended([&] { return type(fields...); }); };
}

}  // namespace arena
