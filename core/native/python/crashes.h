// Runs Python when a fatal signal arrives, so that debug mode can report before the process ends.
//
// That is not safe in general: the faulting thread may hold a lock that Python needs. So a second
// fault, or a time limit, ends the process by the signal as if nothing had been tried.
#pragma once

#include <nanobind/nanobind.h>

namespace arena {

// Calls `reporter(address, is_write, resumable)` with the GIL. The address may be 0, and is_write
// None. If it returns True, the access is repeated. It is `resumable` on the faulting thread. If
// the main thread keeps the GIL from that one, as while it waits for BLAS, it is called there.
void report_crashes(nanobind::object reporter);

}  // namespace arena
