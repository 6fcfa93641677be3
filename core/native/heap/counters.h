// An arena's figures. A leased arena keeps them in a page that the broker reads, so the order of
// the fields is part of the protocol: only append.
#pragma once

#include "types.h"

#define ARENA_COUNTERS(X) \
  X(live_bytes)           \
  X(peak_live_bytes)      \
  X(live_blocks)          \
  X(allocations)          \
  X(reserved_bytes)       \
  X(peak_reserved_bytes)  \
  X(largest_free_bytes)   \
  X(segments)             \
  X(step)                 \
  X(stale_frees)          \
  X(poison_fills)         \
  X(skipped_fills)        \
  X(skipped_checks)       \
  X(pinned_bytes)         \
  X(survivors)            \
  X(survivor_bytes)       \
  X(quarantined_bytes)    \
  X(capturing)

namespace arena {

struct Counters {
#define ARENA_FIELD(name) u64 name = 0;
  ARENA_COUNTERS(ARENA_FIELD)
#undef ARENA_FIELD
};

// Points at the counters wherever they are kept now.
class CounterPage {
 public:
  CounterPage() = default;
  CounterPage(const CounterPage&) = delete;

  Counters* operator->() const { return current_; }
  Counters& operator*() const { return *current_; }

  // Carries the values over to `page`, or back to private memory if it is null.
  void move_to(Counters* page) {
    Counters* next = page ? page : &own_;
    *next = *current_;
    current_ = next;
  }

 private:
  Counters own_;
  Counters* current_ = &own_;
};

}  // namespace arena
