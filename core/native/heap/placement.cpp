#include "heap/placement.h"

#include <algorithm>

namespace arena {
namespace {

constexpr u32 kNoBin = ~0u;

u32 top_bit(u64 value) { return 63 - static_cast<u32>(__builtin_clzll(value)); }
u32 low_bit(u64 value) { return static_cast<u32>(__builtin_ctzll(value)); }

// Removes and returns the edge at `unit`, if there is one.
NodeId take_edge(std::map<u64, NodeId>& edges, u64 unit) {
  const auto found = edges.extract(unit);
  return found ? found.mapped() : kNone;
}

}  // namespace

inline u32 Placement::first_bin_from(const Bins& bins, u32 bin) {
  u32 level = bin / kClasses;
  u32 classes = bins.classes[level] & (~0u << bin % kClasses);
  if (!classes) {
    const u64 levels = bins.levels & (~u64{1} << level);
    if (!levels) return kNoBin;
    level = low_bit(levels);
    classes = bins.classes[level];
  }
  return level * kClasses + low_bit(classes);
}

inline void Placement::file(NodeId id) {
  Node& node = nodes_[id];
  const u32 bin = bin_of(units_of(id));
  const bool tail = nodes_[node.above].state == kEdge;
  Bins& bins = lanes_[node.lane][tail];
  node.bin = static_cast<u16>(bin);
  node.tail = tail;
  node.state = kFree;
  node.previous = kNone;
  node.next = bins.heads[bin];
  nodes_[node.next].previous = id;
  bins.heads[bin] = id;
  bins.classes[bin / kClasses] |= 1u << bin % kClasses;
  bins.levels |= u64{1} << bin / kClasses;
}

inline void Placement::unfile(NodeId id) {
  Node& node = nodes_[id];
  node.state = kTaken;
  nodes_[node.next].previous = node.previous;
  if (node.previous) {
    nodes_[node.previous].next = node.next;
    return;
  }
  Bins& bins = lanes_[node.lane][node.tail];
  const u32 bin = node.bin;
  if ((bins.heads[bin] = node.next)) return;
  if (!(bins.classes[bin / kClasses] &= ~(1u << bin % kClasses))) {
    bins.levels &= ~(u64{1} << bin / kClasses);
  }
}

// For a free node whose size has changed. Most changes to a large one leave it in its bin.
inline void Placement::resized(NodeId id) {
  if (bin_of(units_of(id)) != nodes_[id].bin) refile(id);
}

// A node is filed as a hole or a tail, so one whose upper neighbour changed is filed again.
void Placement::refile(NodeId id) {
  if (nodes_[id].state != kFree) return;
  unfile(id);
  file(id);
}

inline NodeId Placement::make(u64 start, State state) {
  NodeId id = spare_;
  if (id) {
    spare_ = nodes_[id].next;
  } else {
    id = static_cast<NodeId>(nodes_.size());
    nodes_.emplace_back();
  }
  nodes_[id] = Node{start, kNone, kNone, {kNone}, kNone, 0, 0, state, false};
  return id;
}

inline void Placement::discard(NodeId id) {
  nodes_[id].next = spare_;
  spare_ = id;
}

inline void Placement::chain(NodeId below, NodeId above) {
  nodes_[below].above = above;
  nodes_[above].below = below;
}

NodeId Placement::cut(NodeId id, u64 units) {
  const NodeId rest = make(nodes_[id].start + units, kTaken);
  Node& node = nodes_[id];
  nodes_[rest].lane = node.lane;
  chain(rest, node.above);
  chain(id, rest);
  return rest;
}

inline NodeId Placement::cut_front(NodeId id, u64 units) {
  const NodeId front = make(nodes_[id].start, kTaken);
  Node& node = nodes_[id];
  node.start += units;
  chain(node.below, front);
  chain(front, id);
  return front;
}

inline void Placement::absorb_below(NodeId id) {
  const NodeId below = nodes_[id].below;
  nodes_[id].start = nodes_[below].start;
  chain(nodes_[below].below, id);
  discard(below);
}

inline NodeId Placement::find_in(const Bins& bins, u64 units, u32 tries) const {
  if (!bins.levels) return kNone;
  const u32 bin = bin_of(units);
  for (NodeId id = bins.heads[bin]; id && tries--; id = nodes_[id].next) {
    if (units_of(id) >= units) return id;
  }
  const u32 larger = first_bin_from(bins, bin + 1);
  return larger == kNoBin ? kNone : bins.heads[larger];
}

NodeId Placement::find(u64 bytes, LaneId lane, bool thorough) const {
  const u32 tries = thorough ? ~0u : kQuickSearch;
  const NodeId hole = find_in(lanes_[lane][0], bytes / kAlignment, tries);
  return hole ? hole : find_in(lanes_[lane][1], bytes / kAlignment, tries);
}

NodeId Placement::take(NodeId found, u64 bytes) {
  const u64 units = bytes / kAlignment, spare = units_of(found) - units;
  NodeId taken = found;
  if (spare) {
    taken = takes_high_end(found, units) ? cut(found, spare) : cut_front(found, units);
    resized(found);
  } else {
    unfile(found);
  }
  nodes_[taken].born = ++takes_;
  return taken;
}

Span Placement::aim(NodeId found, u64 bytes) const {
  const Span whole = span(found);
  const u64 begin = takes_high_end(found, bytes / kAlignment) ? whole.end - bytes : whole.begin;
  return {begin, begin + bytes};
}

void Placement::give_back(NodeId id, LaneId lane) {
  if (units_of(id) > kSmallUnits) last_freed_ = units_of(id);
  merge_free(id, lane);
}

inline void Placement::merge_free(NodeId id, LaneId lane) {
  const auto joins = [&](NodeId other) {
    return nodes_[other].state == kFree && nodes_[other].lane == lane;
  };
  const NodeId below = nodes_[id].below, above = nodes_[id].above;
  nodes_[id].lane = lane;
  if (joins(below)) {
    unfile(below);
    absorb_below(id);
  }
  if (!joins(above)) return file(id);
  absorb_below(above);
  resized(above);
}

void Placement::move_lane(LaneId from, LaneId to) {
  for (const NodeId id : free_nodes(from)) {
    unfile(id);
    merge_free(id, to);
  }
}

void Placement::add(Span span, LaneId lane, bool merge) {
  const u64 start = span.begin / kAlignment, end = span.end / kAlignment;
  NodeId below, above;
  if (const NodeId edge = merge ? take_edge(ends_, start) : kNone) {
    below = nodes_[edge].below;
    discard(edge);
  } else {
    below = make(start, kEdge);
    if (merge) starts_[start] = below;
  }
  if (const NodeId edge = merge ? take_edge(starts_, end) : kNone) {
    above = nodes_[edge].above;
    discard(edge);
  } else {
    above = make(end, kEdge);
    if (merge) ends_[end] = above;
  }
  const NodeId id = make(start, kTaken);
  chain(below, id);
  chain(id, above);
  refile(below);
  merge_free(id, lane);
}

NodeId Placement::covering(Span part, LaneId lane) const {
  for (const NodeId id : free_nodes(lane, part.size())) {
    if (span(id).begin <= part.begin && part.end <= span(id).end) return id;
  }
  return kNone;
}

bool Placement::remove(Span gone, LaneId lane) {
  const NodeId found = covering(gone, lane);
  if (!found) return false;

  NodeId id = found;
  const Span whole = span(id);
  unfile(id);
  if (whole.end > gone.end) file(split(id, gone.end - whole.begin));
  if (whole.begin < gone.begin) {
    id = split(id, gone.begin - whole.begin);
    file(found);
  }

  // On each side the range either ended here already, or now needs an edge.
  const u64 start = gone.begin / kAlignment, end = gone.end / kAlignment;
  const NodeId below = nodes_[id].below, above = nodes_[id].above;
  discard(id);
  if (nodes_[below].state == kEdge) {
    starts_.erase(start);
    discard(below);
  } else {
    chain(below, ends_[start] = make(start, kEdge));
    refile(below);
  }
  if (nodes_[above].state == kEdge) {
    ends_.erase(end);
    discard(above);
  } else {
    chain(starts_[end] = make(end, kEdge), above);
  }
  return true;
}

std::vector<NodeId> Placement::free_nodes(LaneId lane, u64 at_least) const {
  std::vector<NodeId> found;
  for (const Bins& bins : lanes_[lane]) {
    u32 bin = first_bin_from(bins, bin_of(at_least / kAlignment));
    for (; bin != kNoBin; bin = first_bin_from(bins, bin + 1)) {
      for (NodeId id = bins.heads[bin]; id; id = nodes_[id].next) found.push_back(id);
    }
  }
  return found;
}

u64 Placement::largest(LaneId lane) const {
  u64 units = 0;
  for (const Bins& bins : lanes_[lane]) {
    if (!bins.levels) continue;
    const u32 level = top_bit(bins.levels);
    NodeId id = bins.heads[level * kClasses + top_bit(bins.classes[level])];
    for (u32 tries = kQuickSearch; id && tries--; id = nodes_[id].next) {
      units = std::max(units, units_of(id));
    }
  }
  return units * kAlignment;
}

u64 Placement::free_below(u64 end, LaneId lane) const {
  const auto edge = ends_.find(end / kAlignment);
  if (edge == ends_.end()) return 0;
  const NodeId id = nodes_[edge->second].below;
  return nodes_[id].state == kFree && nodes_[id].lane == lane ? span(id).size() : 0;
}

}  // namespace arena
