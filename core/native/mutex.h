// The heap's mutex. An allocation is so short that std::mutex's two atomic instructions would be
// a third of it. This one has one: it is released by a plain store.
//
// That store may pass the load which looks for sleepers, and so miss one that has just arrived.
// A sleeper therefore also wakes by itself, and a missed wake-up costs it a short nap.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <ctime>

#include "types.h"

namespace arena {

class Mutex {
 public:
  void lock() {
    if (held_.exchange(1, std::memory_order_acquire)) wait();
  }

  void unlock() {
    held_.store(0, std::memory_order_release);
    if (wanted_.load(std::memory_order_relaxed)) wake();
  }

 private:
  static constexpr int kSpins = 200;
  static constexpr long kNapNanoseconds = 200'000;

  [[gnu::cold, gnu::noinline]] void wait() {
    for (int spin = 0; spin < kSpins; ++spin) {
      if (!held_.load(std::memory_order_relaxed) && !held_.exchange(1)) return;
    }
    const timespec nap{0, kNapNanoseconds};
    for (wanted_ = true; held_.exchange(1); wanted_ = true) futex(FUTEX_WAIT_PRIVATE, &nap);
  }

  // Whoever wakes sets `wanted_` again, and so passes the turn on to the other sleepers.
  [[gnu::cold, gnu::noinline]] void wake() {
    wanted_ = false;
    futex(FUTEX_WAKE_PRIVATE, nullptr);
  }

  void futex(int operation, const timespec* timeout) {
    const int saved = errno;  // a free must not change it
    syscall(SYS_futex, &held_, operation, 1, timeout);
    errno = saved;
  }

  std::atomic<u32> held_{0};
  std::atomic<bool> wanted_{false};
};

}  // namespace arena
