// Heap: its own life, the memory that it is given, and captures.
#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <set>

#include "heap.h"

namespace arena {
namespace {

// Every heap in the process, so that none is halfway through a change at a fork. Never
// destroyed: a framework may free a tensor after static destructors have run.
struct Registry {
  std::mutex mutex;
  std::set<Heap*> heaps;
};

Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

bool overlaps_any(Span span, const std::vector<Span>& others) {
  return std::any_of(others.begin(), others.end(),
                     [&](Span other) { return other.begin < span.end && span.begin < other.end; });
}

}  // namespace

Heap::Heap(std::unique_ptr<Device> device, const HeapOptions& options)
    : poison_(options.poison || options.debug),
      stream_(options.stream),
      device_(std::move(device)),
      blocks_(options.seed),
      pool_(*device_, counters_, options.stream, poison_),
      sanitizer_(options.debug ? std::make_unique<Sanitizer>(*device_, counters_) : nullptr),
      recycler_(*device_, blocks_, pool_, counters_, sanitizer_.get(), poison_,
                options.quarantine_bytes),
      scopes_(1),
      scope_serial_(options.seed) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
  const std::lock_guard lock(registry().mutex);
  registry().heaps.insert(this);
}

Heap::~Heap() {
  const std::lock_guard lock(registry().mutex);
  registry().heaps.erase(this);
}

void Heap::before_fork() {
  registry().mutex.lock();
  for (Heap* heap : registry().heaps) heap->mutex_.lock();
}

void Heap::after_fork_in_parent() {
  for (Heap* heap : registry().heaps) heap->mutex_.unlock();
  registry().mutex.unlock();
}

void Heap::after_fork_in_child() {
  for (Heap* heap : registry().heaps) {
    heap->inert_ = true;
    heap->newest_.withdraw();
    heap->counters_.move_to(nullptr);
  }
  after_fork_in_parent();
}

std::optional<Span> Heap::prepare(u64 size, Stream stream, Space space) {
  const Lock lock(*this);
  if (!usable()) return std::nullopt;
  const LaneId lane = pool_.lane_for(stream, space);
  recycler_.collect(true);
  pool_.gather(lane);
  const NodeId node = pool_.find(footprint(size), lane);
  return node ? std::optional(pool_.span(node)) : std::nullopt;
}

u64 Heap::free_below(u64 end, Stream stream, Space space) {
  const Lock lock(*this);
  return pool_.free_below(end, pool_.lane_for(stream, space));
}

void Heap::add_range(Span span, Stream stream, Space space, bool merge) {
  const Lock lock(*this);
  pool_.add(span, pool_.lane_for(stream, space), merge);
  counters_->largest_free_bytes = pool_.largest_free();
  trace(TraceEvent::kGrow, 0, span, 0);
}

std::vector<Span> Heap::held_spans() {
  std::vector<Span> held;
  if (!holders_) return held;
  blocks_.for_each([&](Slot slot) {
    const Block& block = blocks_[slot];
    const bool wanted = closed_ || block.fate != Fate::kLive;  // a live block holds its own place
    if (wanted && (block.flags & kFramework || blocks_.detail(slot).views)) {
      held.push_back({block.address, block.address + block.size});
    }
  });
  return held;
}

std::vector<Span> Heap::withdraw(const std::vector<Span>& spans, Space space, u64 enough) {
  std::vector<Span> taken;
  Fence fence;
  {
    const Lock lock(*this);
    if (!usable() || !pool_.may_unmap()) return taken;
    const LaneId lane = pool_.lane_for(stream_, space);
    recycler_.collect(true);
    pool_.gather(lane);
    const std::vector<Span> held = held_spans();
    u64 bytes = 0;
    for (const Span span : spans) {
      if (bytes >= enough || overlaps_any(span, held) || !pool_.remove(span, lane)) continue;
      if (sanitizer_) {
        sanitizer_->check_free(span, stream_, 0);
        sanitizer_->forget(span);
      }
      trace(TraceEvent::kShrink, 0, span, 0);
      taken.push_back(span);
      bytes += span.size();
    }
    counters_->largest_free_bytes = pool_.largest_free();
    if (taken.empty() || !device_->queues_work) return taken;
    fence = device_->mark(stream_);
  }
  device_->await(fence);
  const Lock lock(*this);
  device_->release(fence);
  return taken;
}

bool Heap::add_framework_stream(Stream stream, bool lasting) {
  const Lock lock(*this);
  return pool_.frameworks().add(stream, lasting);
}

void Heap::drain() {
  std::vector<Slot> postponed;
  LaneId aside;
  {
    const Lock lock(*this);
    if (!usable() || !pool_.may_unmap()) return;
    recycler_.merge_staged();
    if (!pool_.withholds(0) && !recycler_.withholds()) return;
    postponed = recycler_.begin_drain();
    aside = pool_.set_aside();
  }
  device_->await_all();
  const Lock lock(*this);
  if (!usable()) return;
  pool_.share(aside);
  recycler_.finish_drain(postponed);
}

bool Heap::drain_helps(Stream stream) {
  const Lock lock(*this);
  return pool_.withholds(stream) || recycler_.withholds();
}

bool Heap::drain_due() {
  const Lock lock(*this);
  return recycler_.awaits_drain() || pool_.crowded();
}

void Heap::collect() {
  const Lock lock(*this);
  if (usable()) recycler_.collect(false);
}

void Heap::empty_quarantine() {
  const Lock lock(*this);
  if (usable()) recycler_.shrink_quarantine(0);
}

std::vector<Span> Heap::close(SiteId site) {
  const Lock lock(*this);
  if (!usable()) return {};
  device_->close();
  closed_ = true;
  counters_.move_to(nullptr);
  blocks_.for_each([&](Slot slot) {
    Block& block = blocks_[slot];
    block.pins = 0;
    if (block.fate == Fate::kLive && !(block.flags & kFramework)) end(slot, Fate::kClosed, site);
  });
  counters_->pinned_bytes = counters_->quarantined_bytes = counters_->largest_free_bytes = 0;
  counters_->reserved_bytes = counters_->segments = 0;
  return held_spans();
}

u64 Heap::holders() {
  const Lock lock(*this);
  return holders_;
}

CaptureId Heap::begin_capture() {
  const Lock lock(*this);
  recycler_.collect(true);
  return pool_.begin_capture();
}

void Heap::end_capture() {
  const Lock lock(*this);
  pool_.end_capture();
}

CaptureId Heap::new_capture() {
  const Lock lock(*this);
  return pool_.new_capture();
}

void Heap::expect_capture(CaptureId id, Stream stream) {
  const Lock lock(*this);
  pool_.expect_capture(id, stream);
}

void Heap::release_capture(CaptureId id) {
  const Lock lock(*this);
  if (!usable()) return;
  pool_.release_capture(id);
  recycler_.collect(false);
}

bool Heap::capturing(Stream stream) {
  const Lock lock(*this);
  return usable() && (stream == kEveryStream ? !pool_.may_unmap() : pool_.frozen(stream));
}

std::vector<u64> Heap::take_skipped() {
  const Lock lock(*this);
  return pool_.take_skipped();
}

}  // namespace arena
