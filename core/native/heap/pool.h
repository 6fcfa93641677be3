// Free memory in stream order.
//
// Memory freed on a stream may still be in use by that stream's queued work, so it waits in that
// stream's lane, where the same stream takes it back at no cost. Another stream takes it only
// behind an event, and the piece then stays with the new stream, so a steady loop records none.
//
// No stream borrows from a framework's stream. PyTorch and CuPy reuse a freed block only on its own
// stream, so programs go on reading it on others, and no event on its own would follow such a read.
// That memory reaches other streams through a drain: set_aside, a wait for the device, and share.
//
// On the host, memory comes back only when its streams are done, and one lane serves them all.
//
// A graph keeps the addresses it captured, so what a capture allocates returns to lanes of its
// own until the capture is released.
//
// A segment that is given back leaves a gap, which placement still counts as free. A block that
// would land in a gap is refused until the caller has mapped memory there. So blocks go where they
// would have gone without the trim, and the heap never needs more memory because of it.
//
// With poison on, all free memory outside those capture lanes holds the poison word.
#pragma once

#include <map>
#include <vector>

#include "devices/device.h"
#include "heap/counters.h"
#include "heap/framework_streams.h"
#include "heap/gaps.h"
#include "heap/placement.h"

namespace arena {

// Private memory is for NumPy's arrays and CPU tensors: ordinary pages that a fork copies.
enum class Space : u8 { kShared, kPrivate };

class Pool {
 public:
  Pool(Device& device, CounterPage& counters, Stream home, bool poison);

  // The lane that a request on `stream` draws from. The legacy stream cannot capture, so the
  // driver is not asked about it if the caller announces its captures and no work will be queued.
  LaneId lane_for(Stream stream, Space space, bool announces_captures = false) {
    if (!device_.queues_work && !declared_) return static_cast<LaneId>(space);
    frameworks_.set_caller(stream);
    const bool plain = announces_captures && stream == kDefaultStream && !poison_ && !declared_ &&
                       !watched_ && expected_.empty();
    return find_lane(stream, space, plain ? 0 : capture_for(stream));
  }
  FrameworkStreams& frameworks() { return frameworks_; }

  // A node of the lane's own, or kNone.
  NodeId take(u64 bytes, LaneId lane, bool thorough = false) {
    const NodeId found = find(bytes, lane, thorough);
    if (!found || paused_ || !mapped(found, bytes)) return kNone;
    ++lanes_[lane].taken;
    return placement_.take(found, bytes);
  }
  // The free node that take would use, even if the block would lie in a gap.
  NodeId find(u64 bytes, LaneId lane, bool thorough) const {
    const NodeId found = placement_.find(bytes, lane, false);
    return found || !thorough ? found : placement_.find(bytes, lane, true);
  }
  bool mapped(NodeId found, u64 bytes) const {
    return gaps_.empty() || !gaps_.overlaps(placement_.aim(found, bytes));
  }
  // A node from another lane, or kNone.
  NodeId borrow(u64 bytes, LaneId lane);
  // Moves all other lanes' memory into this one, where it can merge.
  void gather(LaneId lane);
  void give_back(NodeId node, LaneId lane);
  NodeId split(NodeId node, u64 bytes, LaneId lane);
  void poison(Span span, LaneId lane);

  // Whether a framework's stream other than `except` has free memory.
  bool withholds(Stream except) const;
  // Whether so many streams have come and gone that a drain should merge their lanes.
  bool crowded() const;
  // Moves the free memory of frameworks' streams to a new lane that nothing draws from.
  LaneId set_aside();
  // Gives that lane's memory to the arena's own stream. No stream may be using it.
  void share(LaneId aside);
  // Makes a taken node of `lane` come back to the arena's own stream, and returns that lane.
  LaneId send_home(LaneId lane);
  Stream home() const { return home_; }

  void add(Span span, LaneId lane, bool merge);
  // Turns a segment into a gap, if all of it is free in the lane.
  bool vacate(Span span, LaneId lane);
  // Takes the gaps out of placement, so that blocks go only where memory is mapped.
  void hide_gaps();
  void show_gap(Span span, Space space);
  const Gaps& gaps() const { return gaps_; }

  // While paused, no memory is mapped. Nothing can be taken, and every stream counts as frozen, so
  // a dead block that needs a fill waits.
  void set_paused(bool paused);
  bool paused() const { return paused_; }
  std::vector<Span> held_by_captures() const;  // free memory that a graph still uses

  // Between these two, every allocation belongs to the capture, on whichever stream.
  CaptureId begin_capture();
  void end_capture();
  CaptureId new_capture() { return ++last_capture_; }
  // Until called with 0, a capture that is detected from `stream` counts as `id`.
  void expect_capture(CaptureId id, Stream stream);
  void release_capture(CaptureId id);
  // The capture that forbids waits, queries and fills on `stream` now, or 0.
  CaptureId frozen(Stream stream);
  bool may_unmap() { return expected_.empty() && !frozen(home_); }
  // Whether a fill on a framework's stream, queued now, would follow every read of a freed block.
  bool may_poison(Stream stream) {
    return expected_.empty() && !frozen(stream) && frameworks_.follows_all(stream);
  }
  void skip_fill(CaptureId id);
  // For each capture that has skipped fills and was not returned before, how many.
  std::vector<u64> take_skipped();

  // Whether the lane belongs to a capture that has not been released.
  bool held(LaneId lane) const { return lanes_[lane].capture && !lanes_[lane].released; }
  Stream stream_of(LaneId lane) const { return frameworks_.or_home(lanes_[lane].stream); }
  Span span(NodeId node) const { return placement_.span(node); }
  std::vector<Span> free_spans(LaneId lane) const;  // without the gaps
  u64 largest_free() const;
  std::vector<Stream> streams() const;
  const Placement& placement() const { return placement_; }

  // Calls visit(span, stream) for all poisoned free memory, to queue work on it.
  template <class Visit>
  void for_each_free(Visit visit) {
    for (LaneId lane = 0; lane < lanes_.size(); ++lane) {
      if (!lanes_[lane].open || lanes_[lane].capture) continue;
      for (const Span part : free_spans(lane)) visit(part, stream_of(lane));
      lanes_[lane].stamp = ++clock_;
    }
  }

 private:
  struct Lane {
    Stream stream = 0;
    CaptureId capture = 0;
    Space space = Space::kShared;
    bool open = false;
    bool released = false;
    u64 taken = 0;              // nodes that will come back here
    u64 stamp = 0;              // the clock when its stream last got work on its free memory
    std::vector<u64> followed;  // for each lane, the stamp that this stream is ordered after
  };

  struct Skipped {
    u64 fills = 0;
    bool reported = false;
  };

  CaptureId capture_for(Stream stream);
  CaptureId name_capture(u64 number);
  LaneId find_lane(Stream stream, Space space, CaptureId capture);
  LaneId open_lane(Stream stream, Space space, CaptureId capture);
  LaneId lane_of(Span free) const;
  bool owned(LaneId lane) const;
  bool lends(LaneId donor, LaneId lane) const;
  bool follow(LaneId lane, LaneId donor);
  void close_unused_lanes(LaneId except);

  Device& device_;
  CounterPage& counters_;
  const Stream home_;
  const bool poison_;
  FrameworkStreams frameworks_;
  Placement placement_;
  Gaps gaps_;  // each lies within one free node, which is not a capture's
  std::vector<Lane> lanes_;
  LaneId recent_ = 0;
  bool paused_ = false;
  u64 segments_away_ = 0, bytes_away_ = 0;  // the counters from before a pause
  u64 clock_ = 0;

  CaptureId last_capture_ = 0, declared_ = 0;
  std::map<Stream, CaptureId> expected_;
  std::map<u64, CaptureId> detected_;  // by the driver's number
  Stream watched_ = 0;                 // the stream last seen capturing
  std::map<CaptureId, Skipped> skipped_;
};

}  // namespace arena
