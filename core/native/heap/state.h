// The data that a heap's parts share, its invariants, and the lock that guards it.
//
// The mutex is a leaf: nothing that holds it calls Python or waits for a device, so any thread or
// finalizer may enter. In a forked child a heap is inert: every block reads as dead, and nothing
// changes.
#pragma once

#include <tsl/robin_map.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "heap/recycler.h"
#include "heap/site_counts.h"

namespace arena {

struct HeapOptions {
  Stream stream = 0;  // the arena's own
  bool poison = false;
  bool debug = false;
  u64 quarantine_bytes = 0;
  u32 seed = 0;
};

// For a framework that allocates on threads of its own: the reclaiming scope opened last.
constexpr ScopeId kAnyScope = ~u64{0};

struct TraceEvent {
  enum Kind : u8 { kAlloc, kFree, kStep, kGrow, kShrink } kind;
  SiteId site;
  BlockId id;
  u64 address, size;
};

struct OpenScope {
  u32 serial = 0;  // 0 while the entry is spare
  u32 parent = kNone;
  u32 children = 0;
  bool step = false, reclaim = false;
  std::shared_ptr<const ScopeLabel> label;
};

constexpr ListId list_of(u32 scope) { return kFirstScopeList + scope; }

// Whenever the mutex is free and the heap is usable:
//
//   live_bytes, live_blocks, pinned_bytes and survivors are sums over the live blocks
//   quarantined_bytes is the sum over the nodes of the blocks in quarantine
//   reserved_bytes is the sum over all of the pool's nodes, free and taken, less its gaps
//   a live block lies inside its node, and no two blocks have the same node
//   a block in a scope's list is live, and that scope is open
//   by_address has exactly the blocks with kByAddress
//   holders is the number of raw views, plus the blocks with kFramework
//
// A checked build asserts these, and Placement's own, each time that the mutex is released.
struct HeapState {
  HeapState(std::unique_ptr<Device> device, const HeapOptions& options);
  ~HeapState();

  bool usable() const { return !inert && !closed; }
  u64 footprint(u64 size) const;  // a block's size with its padding and guards

  // The rest need the mutex.
  Slot find_live(BlockId id) {
    const Slot slot = blocks.find(id);
    return !inert && blocks[slot].fate == Fate::kLive ? slot : kNone;
  }
  Slot require_live(BlockId id);
  u32 find_scope(ScopeId id) const;
  ListId list_for(u16 flags, u32 scope) const;
  void end(Slot slot, Fate fate, SiteId site);
  BlockInfo describe(Slot slot);
  std::vector<Span> held_spans();
  void refresh_counters();
  void assert_invariants();
  void trace(TraceEvent::Kind kind, BlockId id, Span span, SiteId site) {
    if (recording) events.push_back({kind, site, id, span.begin, span.size()});
  }

  // Blocks are aligned, so the hash must not depend on an address's low bits alone.
  struct AddressHash {
    size_t operator()(u64 address) const { return (address * 0x9E3779B97F4A7C15ull) >> 32; }
  };

  std::mutex mutex;
  std::atomic<bool> inert{false}, closed{false};
  const bool poison;
  bool recording = false;
  const Stream own_stream;
  const std::unique_ptr<Device> device;
  CounterPage counters;
  BlockTable blocks;
  Pool pool;
  const std::unique_ptr<Sanitizer> sanitizer;  // null unless in debug mode
  SiteCounts sites;                            // empty unless in debug mode
  Recycler recycler;
  tsl::robin_map<u64, Slot, AddressHash> by_address;
  u64 holders = 0;
  u64 foreign_bytes = 0;  // the part of reserved_bytes that is another allocator's
  u64 recent_peak = 0, resident_peak = 0;  // of live bytes, for Ranges::release_idle_pages
  std::vector<OpenScope> scopes;
  std::vector<u32> reclaiming;           // the open scopes with reclaim=True, oldest first
  std::atomic<u32> reclaiming_count{0};  // its size, for readers without the mutex
  std::vector<TraceEvent> events;
};

// Holds the mutex, and sends batched device work before letting go, so that a fill is always
// queued before its memory's next owner can queue anything.
class HeapLock {
 public:
  explicit HeapLock(HeapState& heap) : heap_(heap) { heap.mutex.lock(); }
  HeapLock(const HeapLock&) = delete;
  ~HeapLock() {
    if (heap_.poison && heap_.usable()) heap_.device->flush();
    heap_.pool.frameworks().set_caller(0);
    if (kChecked && heap_.usable()) heap_.assert_invariants();
    heap_.mutex.unlock();
  }

 private:
  HeapState& heap_;
};

}  // namespace arena
