// Asserts the invariants that state.h and placement.h list. Only a checked build calls these.
#include <cstdio>
#include <cstdlib>
#include <set>

#include "heap/state.h"

#define ARENA_HOLDS(condition)                                                \
  if (!(condition)) {                                                         \
    std::fprintf(stderr, "a heap invariant does not hold: %s\n", #condition); \
    std::abort();                                                             \
  }

namespace arena {

u64 Placement::assert_invariants() const {
  std::set<NodeId> unvisited, spare;
  for (LaneId lane = 0; lane < lanes_.size(); ++lane) {
    for (const NodeId id : free_nodes(lane)) {
      ARENA_HOLDS(nodes_[id].state == kFree && nodes_[id].lane == lane);
      ARENA_HOLDS(unvisited.insert(id).second);
    }
  }
  for (NodeId id = spare_; id; id = nodes_[id].next) spare.insert(id);
  u64 units = 0;
  for (NodeId id = 1; id < nodes_.size(); ++id) {
    const Node& node = nodes_[id];
    if (spare.count(id) || node.state == kEdge) continue;
    const Node& above = nodes_[node.above];
    ARENA_HOLDS(above.below == id && nodes_[node.below].above == id && node.start < above.start);
    units += units_of(id);
    if (node.state != kFree) continue;
    ARENA_HOLDS(unvisited.erase(id) && node.bin == bin_of(units_of(id)));
    ARENA_HOLDS(node.tail == (above.state == kEdge));
    ARENA_HOLDS(above.state != kFree || above.lane != node.lane);
  }
  ARENA_HOLDS(unvisited.empty());
  return units * kAlignment;
}

void HeapState::assert_invariants() {
  // This visits every block, so a large heap is checked only now and then.
  constexpr u64 kAlwaysChecked = 256;
  static thread_local u64 calls = 0;
  if (blocks.size() > kAlwaysChecked && ++calls % blocks.size()) return;

  Counters sums;
  u64 held = 0, addressed = 0;
  std::set<NodeId> nodes;
  blocks.for_each([&](Slot slot) {
    const Block& block = blocks[slot];
    const bool live = block.fate == Fate::kLive;
    held += blocks.detail(slot).views + bool(block.flags & kFramework);
    ARENA_HOLDS(!block.node || nodes.insert(block.node).second);
    if (block.flags & kByAddress) {
      ARENA_HOLDS(by_address.count(block.address) && by_address.at(block.address) == slot);
      ++addressed;
    }
    if (block.list == kQuarantine || block.list == kQuarantineViewed) {
      sums.quarantined_bytes += pool.span(block.node).size();
    }
    ARENA_HOLDS(block.list < kFirstScopeList ||
                (live && scopes[block.list - kFirstScopeList].serial));
    if (!live) return;
    if (block.size && !(block.flags & kForeign)) {
      const Span whole = pool.span(block.node);
      ARENA_HOLDS(whole.begin <= block.address && block.address + block.size <= whole.end);
    }
    ++sums.live_blocks;
    sums.live_bytes += align_up(block.size);
    sums.pinned_bytes += block.pins ? align_up(block.size) : 0;
    sums.survivors += bool(block.flags & kSurvivor);
  });
  ARENA_HOLDS(sums.live_blocks == counters->live_blocks);
  ARENA_HOLDS(sums.live_bytes == counters->live_bytes);
  ARENA_HOLDS(sums.pinned_bytes == counters->pinned_bytes);
  ARENA_HOLDS(sums.survivors == counters->survivors);
  ARENA_HOLDS(sums.quarantined_bytes == counters->quarantined_bytes);
  ARENA_HOLDS(held == holders && addressed == by_address.size());
  u64 placed = foreign_bytes + pool.placement().assert_invariants();
  for (const Span gap : pool.gaps().all()) placed -= gap.size();
  ARENA_HOLDS(counters->reserved_bytes == (pool.paused() ? 0 : placed));
}

}  // namespace arena
