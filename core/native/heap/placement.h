// Decides where blocks go. It hands out integers and never touches the memory it manages.
//
// Policy: two-level segregated fit with 32 classes per power of two and immediate merging, so
// take and give_back cost the same however many blocks are live. Three rules keep it tight:
//
//  * A free node at the end of a range (a tail) is used only when no hole fits. Growth extends
//    the tail, so the larger the tail stays, the less must be leased.
//  * A small request takes the high end of its hole and a large one the low end. Long-lived
//    scalars then gather together and do not cut the space that tensors come back to.
//  * A request that is slightly larger than the last large block freed is probably a cache that
//    grows by copying. It goes beside the younger of its hole's neighbours. Such caches die oldest
//    first, so they then all move through one hole instead of each leaving its own.
//
// Free nodes belong to a lane, and merge only with neighbours of the same lane.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "types.h"

namespace arena {

class Placement {
 public:
  Placement() : nodes_(1) {}

  void add_lane() { lanes_.emplace_back(); }

  // Adds free memory. With `merge` it joins the ranges that touch it.
  void add(Span span, LaneId lane, bool merge);
  // Removes `span` from the heap if one free node of the lane covers it.
  bool remove(Span span, LaneId lane);
  // The lane's free node that covers `span`, or kNone.
  NodeId covering(Span span, LaneId lane) const;

  // A free node of at least `bytes`, or kNone. Only a `thorough` search misses nothing.
  NodeId find(u64 bytes, LaneId lane, bool thorough) const;
  // Cuts `bytes` out of a node that find returned.
  NodeId take(NodeId found, u64 bytes);
  Span aim(NodeId found, u64 bytes) const;  // the span that take would cut
  void give_back(NodeId taken, LaneId lane);
  // Cuts a taken node after `bytes`, and returns the second part.
  NodeId split(NodeId taken, u64 bytes) { return cut(taken, bytes / kAlignment); }
  void move_lane(LaneId from, LaneId to);

  Span span(NodeId id) const {
    return {nodes_[id].start * kAlignment, nodes_[nodes_[id].above].start * kAlignment};
  }
  bool empty(LaneId lane) const { return !(lanes_[lane][0].levels | lanes_[lane][1].levels); }
  std::vector<NodeId> free_nodes(LaneId lane, u64 at_least = 0) const;
  u64 largest(LaneId lane) const;
  // The lane's free bytes just below `end`, where a mergeable range ends.
  u64 free_below(u64 end, LaneId lane) const;
  // Aborts unless the invariants below hold, and returns the bytes in all nodes.
  u64 assert_invariants() const;

 private:
  static constexpr u32 kClassBits = 5, kClasses = 1 << kClassBits, kLevels = 40;
  static constexpr u64 kSmallUnits = 64 * 1024 / kAlignment;
  static constexpr u32 kQuickSearch = 8;  // nodes tried in the request's own class

  // Every range begins and ends with an empty edge node, so neighbours always exist.
  enum State : u8 { kTaken, kFree, kEdge };

  // A node ends where the one above it starts. Between calls:
  //   above.below and below.above are the node itself, and start < above.start
  //   a free node is in exactly one bin, the one for its lane, its size and whether it is a tail
  //   two free neighbours have different lanes
  struct alignas(32) Node {
    u64 start;            // in units of kAlignment
    NodeId below, above;  // by address
    union {
      NodeId previous;  // in its bin, while it is free
      u32 born;         // `takes_` when it was taken
    };
    NodeId next;  // in its bin; it also chains spare nodes
    LaneId lane;
    u16 bin;
    State state;
    bool tail;
  };

  struct Bins {
    u64 levels = 0;                      // bit l: classes[l] != 0
    std::array<u32, kLevels> classes{};  // bit c: heads[l * kClasses + c] != kNone
    std::array<NodeId, kLevels * kClasses> heads{};
  };

  u64 units_of(NodeId id) const { return nodes_[nodes_[id].above].start - nodes_[id].start; }
  static u32 bin_of(u64 units) {
    if (units < kClasses) return static_cast<u32>(units);
    const u32 shift = 63 - static_cast<u32>(__builtin_clzll(units)) - kClassBits;
    return shift * kClasses + static_cast<u32>(units >> shift);
  }
  bool takes_high_end(NodeId id, u64 units) const {
    const Node& node = nodes_[id];
    if (node.tail) return false;
    if (units <= kSmallUnits) return true;
    const bool grown = last_freed_ < units && units < last_freed_ + last_freed_ / 16;
    return grown && age(node.above) < age(node.below);
  }
  u32 age(NodeId id) const { return nodes_[id].state == kTaken ? takes_ - nodes_[id].born : ~0u; }
  static u32 first_bin_from(const Bins& bins, u32 bin);
  NodeId find_in(const Bins& bins, u64 units, u32 tries) const;
  void file(NodeId id);
  void unfile(NodeId id);
  NodeId make(u64 start, State state);
  void discard(NodeId id);
  void chain(NodeId below, NodeId above);
  // Each makes a taken node: of what follows the first `units`, or of those units.
  NodeId cut(NodeId id, u64 units);
  NodeId cut_front(NodeId id, u64 units);
  void merge_free(NodeId id, LaneId lane);
  void absorb_below(NodeId id);
  void resized(NodeId id);
  void refile(NodeId id);

  std::vector<Node> nodes_;
  NodeId spare_ = kNone;
  u32 takes_ = 0;                           // a clock, which may wrap
  u64 last_freed_ = 0;                      // the units of a large block
  std::vector<std::array<Bins, 2>> lanes_;  // holes, then tails
  std::map<u64, NodeId> starts_, ends_;     // the edges of mergeable ranges, by unit
};

}  // namespace arena
