// One arena's blocks and their lifetimes. Both modes run this same class: the client in lease
// mode, the broker in rpc mode. docs/concepts.md states the rules that it keeps.
//
// One mutex guards everything. It is a leaf: nothing here calls Python or waits for a device,
// so any thread or finalizer may enter. A heap that is out of memory says so and returns; its
// caller leases a segment, calls add_range and tries again.
//
// In a forked child a heap is inert: every block reads as dead, and nothing changes.
#pragma once

#include <tsl/robin_map.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "mutex.h"
#include "newest.h"
#include "recycler.h"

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

struct Request {
  u64 size;
  Stream stream;
  ScopeId scope = 0;
  SiteId site = 0;
  u16 flags = 0;  // kPersistent, kFramework, kByAddress
  Space space = Space::kShared;
  BlockId forgotten = 0;  // a dead block to drop first, which saves taking the lock for that
};

struct Placed {
  BlockId id = 0;  // 0: no room, or the heap is closed
  u64 address = 0;
  bool attention = false;  // checks, findings or trace events are waiting to be read
};

struct TraceEvent {
  enum Kind : u8 { kAlloc, kFree, kStep, kGrow, kShrink } kind;
  SiteId site;
  BlockId id;
  u64 address, size;
};

class Heap {
 public:
  Heap(std::unique_ptr<Device> device, const HeapOptions& options);
  ~Heap();

  // Blocks. Each allocation is matched by one drop, or by one drop_address. Where a drop returns
  // true, the heap is closed and the last thing that kept its memory mapped has just gone.
  Placed alloc(const Request& request);
  bool free(BlockId id, SiteId site);  // whether the block is dead now
  bool drop(BlockId id, SiteId site);
  std::optional<bool> drop_address(u64 address, SiteId site);  // empty if not this heap's
  bool add_view(BlockId id, SiteId site);                      // false if it is dead
  bool hold(BlockId id);  // keeps it mapped like a view, for the length of one host access
  bool drop_view(BlockId id);
  bool alive(BlockId id);
  void pin(BlockId id);
  void unpin(BlockId id, SiteId site);
  void persist(BlockId id);
  void record_stream(BlockId id, Stream stream);
  void record_stream_at(u64 address, Stream stream);
  Newest& newest() { return newest_; }

  // Scopes and steps. What reclaims appends the dead to `dead`, if given.
  ScopeId enter_scope(ScopeId parent, std::string name, bool step, bool reclaim);
  void keep(ScopeId scope, BlockId id);
  void exit_scope(ScopeId scope, bool failed, SiteId site, std::vector<BlockId>* dead);
  void reset(SiteId site, std::vector<BlockId>* dead);
  void mark_step_boundary();
  void advance_step();
  bool reclaims_frameworks() const { return reclaiming_count_.load(std::memory_order_relaxed); }

  // Memory. prepare does all it can to make room, and returns free memory that the request fits.
  std::optional<Span> prepare(u64 size, Stream stream, Space space);
  u64 footprint(u64 size) const;
  u64 free_below(u64 end, Stream stream, Space space);
  void add_range(Span span, Stream stream, Space space, bool merge);
  // Takes out those of `spans` that are idle, up to `enough` bytes, once no stream uses them.
  std::vector<Span> withdraw(const std::vector<Span>& spans, Space space, u64 enough);
  // A framework's allocation on a CUDA stream fails until this call has named the stream. It is
  // `lasting` if it cannot be destroyed. False if it was known already.
  bool add_framework_stream(Stream stream, bool lasting);
  // Waits for the device, and lets any stream have what frameworks had freed. Does nothing during
  // a capture, and no capture may begin meanwhile.
  void drain();
  bool drain_helps(Stream stream);  // whether that would give this stream more memory
  bool drain_due();                 // whether to do it before the arena grows
  void collect();
  void empty_quarantine();
  // Ends every block but the frameworks', and returns what views and frameworks still hold.
  std::vector<Span> close(SiteId site);
  u64 holders();

  // Captures.
  CaptureId begin_capture();
  void end_capture();
  CaptureId new_capture();
  void expect_capture(CaptureId id, Stream stream);
  void release_capture(CaptureId id);
  bool capturing(Stream stream);  // for kEveryStream, also if a capture is about to begin
  std::vector<u64> take_skipped();

  // Debug mode.
  void check_all(SiteId site);
  std::pair<u64, std::vector<Stream>> queued_checks();
  std::vector<Corruption> harvest(u64 through);
  std::vector<Leak> leaks();
  void record(bool on);
  std::vector<TraceEvent> take_events();

  // Questions.
  std::optional<BlockInfo> info(BlockId id);
  bool ever_issued(BlockId id);
  std::optional<u64> size_at(u64 address);  // of a block that is freed by address
  std::vector<BlockInfo> blocks_at(u64 address);
  std::vector<BlockInfo> live_blocks();
  std::vector<BlockInfo> stale_blocks();  // dead, yet still held by a raw view or a framework
  std::vector<Stream> streams_of(BlockId id);
  std::vector<Stream> awaited_streams();
  std::vector<Stream> known_streams();
  Counters counters();
  void reset_peaks();
  void show_counters(Counters* page);
  int take_device_error();
  bool usable() const { return !inert_ && !closed_; }
  bool debug() const { return sanitizer_ != nullptr; }

 private:
  class Lock;

  struct Scope {
    u32 serial = 0;  // 0 while the entry is spare
    u32 parent = kNone;
    u32 children = 0;
    bool step = false, reclaim = false;
    std::shared_ptr<const ScopeLabel> label;
  };

  static ListId list_of(u32 scope) { return kFirstScopeList + scope; }
  u32 find_scope(ScopeId id) const;
  u32 require_scope(ScopeId id) const;
  ListId list_for(u16 flags, u32 scope) const;
  Slot require_live(BlockId id);
  NodeId place_slowly(u64 bytes, LaneId lane);
  void note_birth(Slot slot, SiteId site);
  void request_end(Slot slot, Fate fate, SiteId site);
  void end(Slot slot, Fate fate, SiteId site);
  bool disown(Slot slot, SiteId site);
  std::optional<bool> disown_address(u64 address, SiteId site);
  [[gnu::noinline]] void settle_newest();
  Slot add_holder(BlockId id);
  void add_stream(Slot slot, Stream stream);
  void finish_step();
  void refresh_counters();
  void forget_newborn();
  BlockInfo describe(Slot slot);
  std::vector<Span> held_spans();
  bool needs_attention() const;
  void trace(TraceEvent::Kind kind, BlockId id, Span span, SiteId site) {
    if (recording_) events_.push_back({kind, site, id, span.begin, span.size()});
  }

  static void before_fork();
  static void after_fork_in_parent();
  static void after_fork_in_child();

  Mutex mutex_;
  Newest newest_;
  std::atomic<bool> inert_{false}, closed_{false};
  const bool poison_;
  bool recording_ = false;
  const Stream stream_;
  const std::unique_ptr<Device> device_;
  CounterPage counters_;
  BlockTable blocks_;
  Pool pool_;
  const std::unique_ptr<Sanitizer> sanitizer_;
  Recycler recycler_;

  // Blocks are aligned, so the low bits of an address say nothing.
  struct AddressHash {
    size_t operator()(u64 address) const { return (address * 0x9E3779B97F4A7C15ull) >> 32; }
  };
  tsl::robin_map<u64, Slot, AddressHash> by_address_;
  u64 holders_ = 0;  // raw views and framework blocks

  std::vector<Scope> scopes_;
  std::vector<u32> spare_scopes_, reclaiming_;
  std::atomic<u32> reclaiming_count_{0};
  u32 scope_serial_;
  std::vector<TraceEvent> events_;
};

// Holds the mutex, and sends batched device work before letting go, so that a fill is always
// queued before its memory's next owner can queue anything.
class Heap::Lock {
 public:
  explicit Lock(Heap& heap) : heap_(heap) {
    heap.mutex_.lock();
    if (__builtin_expect(heap.newest_.offered(), false)) heap.settle_newest();
  }
  ~Lock() {
    if (heap_.poison_ && heap_.usable()) heap_.device_->flush();
    heap_.pool_.frameworks().set_caller(0);
    heap_.mutex_.unlock();
  }

 private:
  Heap& heap_;
};

}  // namespace arena
