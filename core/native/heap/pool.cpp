#include "heap/pool.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace arena {
namespace {

constexpr LaneId kFixedLanes = 2;  // the arena's own stream, in each Space
constexpr LaneId kHomeLane = 0;
constexpr CaptureId kSetAside = ~CaptureId{0};  // a dummy capture, which keeps a lane unused
constexpr CaptureId kPaused = kSetAside - 1;
constexpr size_t kStreamLimit = 256;  // twice PyTorch's own pools of streams

}  // namespace

Pool::Pool(Device& device, CounterPage& counters, Stream home, bool poison)
    : device_(device),
      counters_(counters),
      home_(device.queues_work ? home : 0),
      poison_(poison),
      frameworks_(device, home_) {
  open_lane(home_, Space::kShared, 0);
  open_lane(home_, Space::kPrivate, 0);
}

LaneId Pool::find_lane(Stream stream, Space space, CaptureId capture) {
  if (!device_.queues_work) stream = 0;
  const auto matches = [&](const Lane& lane) {
    return lane.stream == stream && lane.capture == capture && lane.space == space && lane.open &&
           !lane.released;
  };
  if (matches(lanes_[recent_])) return recent_;
  const auto found = std::find_if(lanes_.begin(), lanes_.end(), matches);
  return recent_ = found == lanes_.end() ? open_lane(stream, space, capture)
                                         : static_cast<LaneId>(found - lanes_.begin());
}

LaneId Pool::open_lane(Stream stream, Space space, CaptureId capture) {
  size_t id = 0;
  while (id < lanes_.size() && lanes_[id].open) ++id;
  if (id >= std::numeric_limits<LaneId>::max()) {
    throw std::length_error("an arena serves at most 65,535 streams and captures at once");
  }
  if (id == lanes_.size()) {
    lanes_.emplace_back();
    placement_.add_lane();
  }
  lanes_[id] = Lane{stream, capture, space, true, false, 0, 0, {}};
  return static_cast<LaneId>(id);
}

// Keeps the table as small as the set of streams in use, however many a program goes through.
void Pool::close_unused_lanes(LaneId except) {
  for (LaneId id = kFixedLanes; id < lanes_.size(); ++id) {
    if (id != except && !lanes_[id].taken && placement_.empty(id)) lanes_[id].open = false;
  }
}

bool Pool::owned(LaneId id) const {
  const Lane& lane = lanes_[id];
  return id >= kFixedLanes && lane.open && !lane.capture && frameworks_.contains(lane.stream);
}

bool Pool::withholds(Stream except) const {
  for (LaneId id = 0; id < lanes_.size(); ++id) {
    if (owned(id) && lanes_[id].stream != except && !placement_.empty(id)) return true;
  }
  return false;
}

bool Pool::crowded() const {
  size_t count = 0;
  for (LaneId id = 0; id < lanes_.size(); ++id) count += owned(id) && !lanes_[id].taken;
  return count > kStreamLimit;
}

LaneId Pool::set_aside() {
  const LaneId aside = open_lane(home_, Space::kShared, kSetAside);
  lanes_[aside].taken = 1;  // keeps it open
  for (LaneId id = 0; id < lanes_.size(); ++id) {
    if (owned(id)) placement_.move_lane(id, aside);
  }
  return aside;
}

void Pool::share(LaneId aside) {
  placement_.move_lane(aside, kHomeLane);
  lanes_[aside].taken = 0;
  close_unused_lanes(kHomeLane);
  if (frameworks_.all().size() <= kStreamLimit) return;
  auto unused = frameworks_.all();
  for (const Lane& lane : lanes_) {
    if (lane.open) unused.erase(lane.stream);
  }
  for (const auto [stream, lasting] : unused) {
    if (lasting) frameworks_.remove(stream);  // so that the client lets go of its object
  }
}

LaneId Pool::send_home(LaneId lane) {
  --lanes_[lane].taken;
  ++lanes_[kHomeLane].taken;
  return kHomeLane;
}

bool Pool::lends(LaneId donor, LaneId lane) const {
  const Lane& from = lanes_[donor];
  return donor != lane && from.open && !from.capture && from.space == lanes_[lane].space &&
         !placement_.empty(donor) && !owned(donor);
}

// Orders the lane's stream after the work that the donor's has on its free memory.
bool Pool::follow(LaneId id, LaneId donor) {
  Lane& lane = lanes_[id];
  const Lane& from = lanes_[donor];
  if (!device_.queues_work || from.stream == lane.stream) return true;
  lane.followed.resize(lanes_.size());
  if (from.stamp <= lane.followed[donor]) return true;
  // An event on a capturing stream marks a point in its graph, not in its earlier work. Within a
  // capture no event is needed: the work before it is the caller's to finish before a replay.
  if (device_.capture_of(from.stream)) return lane.capture != 0;
  const Fence fence = device_.mark(from.stream);
  device_.order(lane.stream, fence, lane.capture && device_.capture_of(lane.stream));
  device_.release(fence);
  lane.followed[donor] = from.stamp;
  return true;
}

NodeId Pool::borrow(u64 bytes, LaneId lane) {
  if (paused_) return kNone;
  if (lanes_[lane].capture) hide_gaps();  // a gap is never refilled during a capture
  for (LaneId donor = 0; donor < lanes_.size(); ++donor) {
    const NodeId found = lends(donor, lane) ? placement_.find(bytes, donor, true) : kNone;
    if (!found || !mapped(found, bytes) || !follow(lane, donor)) continue;
    const NodeId node = placement_.take(found, bytes);
    ++lanes_[lane].taken;
    close_unused_lanes(lane);
    return node;
  }
  return kNone;
}

void Pool::gather(LaneId lane) {
  // A capture's lane would keep all memory until its release. While a capture is expected, any
  // other lane would take the memory that the capture is about to need.
  if (lanes_[lane].capture || !expected_.empty()) return;
  for (LaneId donor = 0; donor < lanes_.size(); ++donor) {
    if (!lends(donor, lane) || !follow(lane, donor)) continue;
    placement_.move_lane(donor, lane);
    if (lanes_[donor].stamp) lanes_[lane].stamp = ++clock_;
  }
  close_unused_lanes(lane);
}

void Pool::give_back(NodeId node, LaneId lane) {
  --lanes_[lane].taken;
  if (lanes_[lane].released) lane = find_lane(lanes_[lane].stream, lanes_[lane].space, 0);
  lanes_[lane].stamp = ++clock_;
  placement_.give_back(node, lane);
}

NodeId Pool::split(NodeId node, u64 bytes, LaneId lane) {
  ++lanes_[lane].taken;
  return placement_.split(node, bytes);
}

void Pool::poison(Span span, LaneId lane) {
  if (paused_) return;  // a resume poisons everything
  device_.fill(span, stream_of(lane));
  ++counters_->poison_fills;
}

std::vector<Span> Pool::free_spans(LaneId lane) const {
  std::vector<Span> spans;
  for (const NodeId node : placement_.free_nodes(lane)) {
    for (const Span part : gaps_.outside(span(node))) spans.push_back(part);
  }
  return spans;
}

LaneId Pool::lane_of(Span free) const {
  LaneId lane = 0;
  while (!placement_.covering(free, lane)) ++lane;
  return lane;
}

void Pool::add(Span span, LaneId lane, bool merge) {
  const auto fill = [&](Span part, LaneId owner) {
    if (held(owner)) return;  // a graph would repeat the fill, or race with it
    poison(part, owner);
    lanes_[owner].stamp = ++clock_;
  };
  for (const Span part : gaps_.outside(span)) {
    if (poison_) fill(part, lane);
    placement_.add(part, lane, merge);
  }
  for (const Span part : gaps_.cut(span)) {
    if (poison_) fill(part, lane_of(part));
  }
  ++counters_->segments;
  counters_->reserved_bytes += span.size();
  counters_->peak_reserved_bytes =
      std::max(counters_->peak_reserved_bytes, counters_->reserved_bytes);
}

bool Pool::vacate(Span span, LaneId lane) {
  if (gaps_.overlaps(span) || !placement_.covering(span, lane)) return false;
  gaps_.add(span);
  --counters_->segments;
  counters_->reserved_bytes -= span.size();
  return true;
}

void Pool::hide_gaps() {
  for (const Span gap : std::exchange(gaps_, {}).all()) placement_.remove(gap, lane_of(gap));
}

void Pool::show_gap(Span span, Space space) {
  for (const Span part : gaps_.outside(span)) {
    placement_.add(part, static_cast<LaneId>(space), true);
    gaps_.add(part);
  }
}

void Pool::set_paused(bool paused) {
  if (std::exchange(paused_, paused) == paused) return;
  std::swap(counters_->segments, segments_away_);
  std::swap(counters_->reserved_bytes, bytes_away_);
  counters_->largest_free_bytes = largest_free();
}

std::vector<Span> Pool::held_by_captures() const {
  std::vector<Span> spans;
  for (LaneId id = 0; id < lanes_.size(); ++id) {
    if (!lanes_[id].open || !held(id) || lanes_[id].capture == kSetAside) continue;
    for (const NodeId node : placement_.free_nodes(id)) spans.push_back(span(node));
  }
  return spans;
}

CaptureId Pool::begin_capture() {
  if (paused_) throw CaptureError("a capture cannot begin while the arena is paused");
  if (declared_) throw CaptureError("a capture is already in progress in this arena");
  hide_gaps();
  if (!frozen(home_)) gather(0);
  counters_->capturing = 1;
  return declared_ = new_capture();
}

void Pool::end_capture() {
  if (!declared_) throw CaptureError("no capture is in progress in this arena");
  counters_->capturing = 0;
  declared_ = 0;
}

CaptureId Pool::capture_for(Stream stream) {
  if (declared_) return declared_;
  const u64 number = device_.capture_of(frameworks_.or_home(stream));
  if (!number) return 0;
  watched_ = stream;
  counters_->capturing = 1;
  CaptureId& id = detected_[number];
  if (!id) id = name_capture(number);
  return id;
}

void Pool::expect_capture(CaptureId id, Stream stream) {
  expected_.erase(stream);
  if (id) expected_.emplace(stream, id);
}

// Several threads may capture at once, each for a pool of its own.
CaptureId Pool::name_capture(u64 number) {
  if (expected_.size() == 1) return expected_.begin()->second;
  for (const auto [stream, id] : expected_) {
    if (device_.capture_of(stream) == number) return id;
  }
  return new_capture();
}

CaptureId Pool::frozen(Stream stream) {
  if (paused_) return kPaused;
  if (!device_.queues_work) return declared_;
  if (const CaptureId id = capture_for(stream)) return id;
  if (!watched_) return 0;
  if (const CaptureId id = capture_for(watched_)) return id;
  watched_ = 0;
  counters_->capturing = 0;
  return 0;
}

void Pool::release_capture(CaptureId capture) {
  if (!capture || capture > last_capture_) throw CaptureError("this arena has no such capture");
  if (!paused_ && frozen(home_))
    throw CaptureError("a capture cannot be released while one is in progress");
  for (LaneId id = 0; id < lanes_.size(); ++id) {
    if (!lanes_[id].open || lanes_[id].capture != capture) continue;
    lanes_[id].released = true;
    const LaneId heir = find_lane(stream_of(id), lanes_[id].space, 0);
    if (poison_) {
      for (const NodeId node : placement_.free_nodes(id)) poison(span(node), heir);
    }
    placement_.move_lane(id, heir);
    lanes_[heir].stamp = ++clock_;
  }
  for (auto entry = detected_.begin(); entry != detected_.end();) {
    entry = entry->second == capture ? detected_.erase(entry) : std::next(entry);
  }
  skipped_.erase(capture);
  close_unused_lanes(0);
}

void Pool::skip_fill(CaptureId id) {
  if (id == kPaused) return;
  ++counters_->skipped_fills;
  ++skipped_[id].fills;
}

std::vector<u64> Pool::take_skipped() {
  std::vector<u64> counts;
  for (auto& [id, skipped] : skipped_) {
    if (skipped.reported || id == declared_) continue;
    skipped.reported = true;
    counts.push_back(skipped.fills);
  }
  return counts;
}

u64 Pool::largest_free() const {
  u64 largest = 0;
  for (LaneId id = 0; id < lanes_.size() && !paused_; ++id) {
    if (!lanes_[id].open || lanes_[id].capture) continue;
    if (gaps_.empty()) {
      largest = std::max(largest, placement_.largest(id));
    } else {
      for (const Span part : free_spans(id)) largest = std::max(largest, part.size());
    }
  }
  return largest;
}

std::vector<Stream> Pool::streams() const {
  std::vector<Stream> found;
  if (watched_) found.push_back(watched_);
  for (const Lane& lane : lanes_) {
    if (lane.open && lane.stream) found.push_back(lane.stream);
  }
  for (const auto [stream, lasting] : frameworks_.all()) found.push_back(stream);
  return found;
}

}  // namespace arena
