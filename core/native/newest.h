// The newest private block, which can be freed and taken again without the heap's lock.
//
// A loop that makes and drops one NumPy temporary would otherwise pay more for the block table
// than malloc costs. While it is idle here the table still shows it as live. Whoever next takes
// the lock settles that first, so nothing that the heap does or reports can tell.
#pragma once

#include <atomic>
#include <utility>

#include "types.h"

namespace arena {

class Newest {
 public:
  // False if it is another block, which is then freed in the usual way.
  bool lay_down(u64 address) {
    u64 seen = word_.load(std::memory_order_relaxed);
    return seen && address_in(seen) == address && word_.compare_exchange_strong(seen, seen | kIdle);
  }

  // The idle block's address if it has exactly this size, or 0.
  u64 pick_up(u64 size) {
    u64 seen = word_.load(std::memory_order_relaxed);
    if (!(seen & kIdle) || (seen & kLowBits) >> 1 != size) return 0;
    if (!word_.compare_exchange_strong(seen, seen & ~kIdle)) return 0;
    // Only the thread that has just won the block writes this.
    reuses_.store(reuses_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    return address_in(seen);
  }

  // The rest are called under the lock.

  void offer(u64 address, u64 size) {
    if (size > kLowBits >> 1 || address >> 48) return;
    word_.store(address / kAlignment << kAddressShift | size << 1, std::memory_order_release);
  }

  bool offered() const { return word_.load(std::memory_order_relaxed); }

  // Ends the offer. Returns the block's address if it is idle, and so must now be freed.
  u64 withdraw() {
    const u64 last = word_.exchange(0);
    return last & kIdle ? address_in(last) : 0;
  }

  u64 take_reuses() {
    const u64 total = reuses_.load(std::memory_order_relaxed);
    return total - std::exchange(counted_, total);
  }

 private:
  // Address, size and state share one word, so that a swap cannot mix up two blocks.
  static constexpr u64 kIdle = 1, kAddressShift = 24, kLowBits = (u64{1} << kAddressShift) - 1;
  static u64 address_in(u64 word) { return (word >> kAddressShift) * kAlignment; }

  std::atomic<u64> word_{0}, reuses_{0};
  u64 counted_ = 0;
};

}  // namespace arena
