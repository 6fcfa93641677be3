// The process's handler for fatal signals. It says what it knows about a fault, and then passes
// the signal to whichever handler was there before.
//
// A handler that is installed later, as faulthandler.enable() does, runs first and raises the
// signal again. The kernel still supplies the faulting address then.
#pragma once

#include <string>

#include "types.h"

namespace arena {

struct Fault {
  int signal;
  u64 address;  // 0 if there is none, or the processor does not report it
  enum Access { kUnknown, kRead, kWrite } access;
};

// Makes a fatal access inside `span` print `sentence` first. Returns a number for forget_range.
u64 name_range(Span span, std::string sentence);
void forget_range(u64 number);

// Has `report` called on the faulting thread for every fatal signal, aborts included. It returns
// true if it has removed the cause, and the access is then repeated.
void report_faults(bool (*report)(const Fault& fault));

}  // namespace arena
