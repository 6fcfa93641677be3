// One arena's blocks and their lifetimes. Both modes run this same class: the client in lease
// mode, the broker in rpc mode. docs/concepts.md states the rules that it keeps.
//
// Heap's own methods are about single blocks. Each other concern is a member with its own header.
// A heap never grows by itself: when alloc finds no room, the caller leases a segment, calls
// ranges.add and tries again.
#pragma once

#include "heap/captures.h"
#include "heap/checks.h"
#include "heap/foreign.h"
#include "heap/growth.h"
#include "heap/ranges.h"
#include "heap/reports.h"
#include "heap/scopes.h"

namespace arena {

struct Request {
  u64 size;
  Stream stream;
  ScopeId scope = 0;
  SiteId site = 0;
  u16 flags = 0;  // kPersistent, kFramework, kByAddress
  Space space = Space::kShared;
  BlockId forgotten = 0;  // a dead block to drop first, which saves taking the lock for that
  Contents contents = {};
  bool announces_captures = false;  // the caller reports each of its own to Pool::expect_capture
};

struct Placed {
  BlockId id = 0;  // 0: no room, or the heap is closed
  u64 address = 0;
  bool attention = false;  // checks, findings or trace events are waiting to be read
};

class Heap {
  HeapState heap_;

 public:
  Heap(std::unique_ptr<Device> device, const HeapOptions& options)
      : heap_(std::move(device), options), scopes(heap_, options.seed) {}

  Scopes scopes;
  Ranges ranges{heap_};
  Captures captures{heap_};
  Checks checks{heap_};
  Foreign foreign{heap_};
  Growth growth{heap_};
  Reports reports{heap_};

  // Each allocation is matched by one drop, or by one drop_address. Where a drop returns true,
  // the heap is closed and the last thing that kept its memory mapped has just gone.
  Placed alloc(const Request& request);
  bool free(BlockId id, SiteId site);  // whether the block is dead now
  bool drop(BlockId id, SiteId site);
  std::optional<bool> drop_address(u64 address, SiteId site);  // empty if not this heap's
  bool add_view(BlockId id, std::optional<SiteId> site);       // false if it is dead
  // Keeps the block mapped for one host access. Reports do not count that as a raw view.
  bool hold(BlockId id) { return add_view(id, std::nullopt); }
  bool drop_view(BlockId id);
  bool alive(BlockId id);
  void pin(BlockId id);
  void unpin(BlockId id, SiteId site);
  void persist(BlockId id);
  void record_stream(BlockId id, Stream stream);
  void record_stream_at(u64 address, Stream stream);
  std::optional<BlockInfo> info(BlockId id);
  bool ever_issued(BlockId id);
  std::optional<u64> size_at(u64 address);  // of a block that is freed by address

  std::vector<Stream> streams_of(BlockId id);
  std::vector<Stream> known_streams();
  bool capturing(Stream stream);  // for kEveryStream, also if a capture is about to begin
  void collect();                 // recycles the dead blocks whose streams have finished
  int take_device_error();
  bool has_findings();
  bool has_news();  // as Placed::attention, for a block that another allocator has placed
  bool poisons() const { return heap_.poison; }

  // Ends every block but the frameworks', and returns what views and frameworks still hold.
  std::vector<Span> close(SiteId site);
  u64 holders();
  bool usable() const { return heap_.usable(); }

 private:
  NodeId place_slowly(u64 bytes, LaneId lane);
  void note_birth(Slot slot, const Request& request);
  bool needs_attention() const;
  void request_end(Slot slot, Fate fate, SiteId site);
  bool disown(Slot slot, SiteId site);
  void add_stream(Slot slot, Stream stream);
};

}  // namespace arena
