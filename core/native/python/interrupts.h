// Makes Python's signal handlers wait while the main thread is inside a call to an arena.
// arena_core/interrupts.py describes the behaviour. All of this needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

namespace arena {

// No exception may be set when it is made. The handlers run at the interpreter's first check after
// the outermost one is destroyed, so after an __enter__ they run inside the block.
class SignalsDeferred {
 public:
  SignalsDeferred();
  SignalsDeferred(const SignalsDeferred&) = delete;
  ~SignalsDeferred();

 private:
  const bool main_;
};

// Takes over an exception, and raises it when the main thread next runs Python. Another thread's
// exception can only be printed.
void raise_later(PyObject* exception);

}  // namespace arena
