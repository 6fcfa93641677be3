// The loops of native.py, which compiles this file together with the core's sources.
#include <chrono>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "devices/host.h"
#include "heap/heap.h"

using namespace arena;

namespace {

template <class Work>
double seconds_each(u64 count, Work work) {
  const auto start = std::chrono::steady_clock::now();
  for (u64 index = 0; index < count; ++index) work(index);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / count;
}

}  // namespace

// With poison off a heap never touches its memory, so the addresses need nothing behind them.
struct Churn {
  Heap heap{std::make_unique<HostDevice>(0), {}};
  std::vector<BlockId> live;
  std::mt19937_64 random{1};

  // 256 B to 1 MiB, each power of two as likely as the next.
  u64 size() { return u64(std::exp2(std::uniform_real_distribution<>(8, 20)(random))); }
};

#pragma GCC visibility push(default)
extern "C" {

Churn* churn_open(u64 blocks) {
  auto* churn = new Churn;
  churn->heap.ranges.add({u64{1} << 44, u64{1} << 45}, 0, Space::kShared, true);
  while (blocks--) churn->live.push_back(churn->heap.alloc({churn->size(), 0}).id);
  return churn;
}

// Frees `count` blocks chosen at random, and allocates one of a random size in place of each.
double churn_run(Churn* churn, u64 count) {
  constexpr u64 kAhead = 8;
  std::vector<std::pair<BlockId*, u64>> plan(count + kAhead);
  for (auto& [victim, size] : plan) {
    victim = &churn->live[churn->random() % churn->live.size()];
    size = churn->size();
  }
  return seconds_each(count, [&](u64 index) {
    __builtin_prefetch(plan[index + kAhead].first);  // this miss is not the heap's
    const auto [victim, size] = plan[index];
    churn->heap.drop(*victim, 0);
    *victim = churn->heap.alloc({size, 0}).id;
  });
}

// Returns how many blocks were live.
u64 churn_close(Churn* churn) {
  const u64 blocks = churn->heap.reports.counters().live_blocks;
  delete churn;
  return blocks;
}

double poison_run(u64 address, u64 bytes, u64 count, u64 word) {
  HostDevice device(static_cast<u32>(word));
  return seconds_each(count, [&](u64) { device.fill({address, address + bytes}, 0); });
}

double memset_run(u64 address, u64 bytes, u64 count, u64 byte) {
  void* (*volatile const set)(void*, int, size_t) = std::memset;  // so that no call is dropped
  void* const start = reinterpret_cast<void*>(address);
  return seconds_each(count, [&](u64) { set(start, static_cast<int>(byte), bytes); });
}
}
#pragma GCC visibility pop
