#include "heap/ranges.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "devices/host.h"

namespace arena {
namespace {

bool overlaps_any(Span span, const std::vector<Span>& others) {
  return std::any_of(others.begin(), others.end(),
                     [&](Span other) { return other.begin < span.end && span.begin < other.end; });
}

}  // namespace

std::optional<Span> Ranges::prepare(u64 size, Stream stream, Space space) {
  const HeapLock lock(heap_);
  if (!heap_.usable() || heap_.pool.paused()) return std::nullopt;
  const LaneId lane = heap_.pool.lane_for(stream, space);
  heap_.recycler.collect(true);
  heap_.pool.gather(lane);
  const u64 bytes = heap_.footprint(size);
  const NodeId node = heap_.pool.find(bytes, lane, true);
  if (!node || !heap_.pool.mapped(node, bytes)) return std::nullopt;
  return heap_.pool.placement().aim(node, bytes);
}

std::optional<Span> Ranges::aim(u64 size, Stream stream, Space space) {
  const HeapLock lock(heap_);
  const LaneId lane = heap_.pool.lane_for(stream, space);
  if (heap_.usable()) heap_.pool.gather(lane);
  const u64 bytes = heap_.footprint(size);
  const NodeId node = heap_.pool.find(bytes, lane, true);
  return node ? std::optional(heap_.pool.placement().aim(node, bytes)) : std::nullopt;
}

u64 Ranges::free_below(u64 end, Stream stream, Space space) {
  const HeapLock lock(heap_);
  return heap_.pool.placement().free_below(end, heap_.pool.lane_for(stream, space));
}

void Ranges::add(Span span, Stream stream, Space space, bool merge) {
  const HeapLock lock(heap_);
  heap_.pool.add(span, heap_.pool.lane_for(stream, space), merge);
  heap_.counters->largest_free_bytes = heap_.pool.largest_free();
  heap_.trace(TraceEvent::kGrow, 0, span, 0);
}

std::vector<Span> Ranges::withdraw(const std::vector<Span>& spans, Space space, u64 enough) {
  std::vector<Span> taken;
  Fence fence;
  {
    const HeapLock lock(heap_);
    if (!heap_.usable() || !heap_.pool.may_unmap()) return taken;
    const LaneId lane = heap_.pool.lane_for(heap_.own_stream, space);
    heap_.recycler.collect(true);
    heap_.pool.gather(lane);
    const std::vector<Span> held = heap_.held_spans();
    u64 bytes = 0;
    for (const Span span : spans) {
      if (bytes >= enough || overlaps_any(span, held) || !heap_.pool.vacate(span, lane)) continue;
      if (heap_.sanitizer) {
        heap_.sanitizer->check_free(span, heap_.own_stream, 0);
        heap_.sanitizer->forget(span);
      }
      heap_.trace(TraceEvent::kShrink, 0, span, 0);
      taken.push_back(span);
      bytes += span.size();
    }
    heap_.counters->largest_free_bytes = heap_.pool.largest_free();
    if (taken.empty() || !heap_.device->queues_work) return taken;
    fence = heap_.device->mark(heap_.own_stream);
  }
  heap_.device->await(fence);
  const HeapLock lock(heap_);
  heap_.device->release(fence);
  return taken;
}

void Ranges::release_idle_pages() {
  const HeapLock lock(heap_);
  if (!heap_.usable() || !heap_.pool.may_unmap()) return;
  const u64 recent = std::exchange(heap_.recent_peak, heap_.counters->live_bytes);
  heap_.resident_peak = std::max(heap_.resident_peak, recent);
  if (heap_.resident_peak < recent + std::max(recent / 4, kSparseBytes)) return;
  heap_.resident_peak = recent;
  heap_.recycler.collect(true);
  const LaneId lane = heap_.pool.lane_for(heap_.own_stream, Space::kPrivate);
  const std::vector<Span> held = heap_.held_spans();
  // Only a long span's poison can wait until its pages are next used.
  const u64 least = heap_.poison ? kSparseBytes : kHugePage;
  for (const Span free : heap_.pool.free_spans(lane)) {
    const Span pages{align_up(free.begin, kHugePage), free.end / kHugePage * kHugePage};
    if (pages.begin + least > pages.end || overlaps_any(pages, held)) continue;
    if (heap_.sanitizer) {
      heap_.sanitizer->check_free(pages, heap_.own_stream, 0);
      heap_.sanitizer->forget(pages);
    }
    madvise(reinterpret_cast<void*>(pages.begin), pages.size(), MADV_DONTNEED);
    if (heap_.poison) heap_.pool.poison(pages, lane);
  }
}

void Ranges::hide_gaps() {
  const HeapLock lock(heap_);
  heap_.pool.hide_gaps();
}

bool Ranges::show_gaps(const std::vector<Span>& spans, Space space) {
  const HeapLock lock(heap_);
  if (!heap_.usable() || !heap_.pool.may_unmap()) {
    heap_.pool.hide_gaps();
    return false;
  }
  for (const Span span : spans) heap_.pool.show_gap(span, space);
  return true;
}

bool Ranges::add_framework_stream(Stream stream, bool lasting) {
  const HeapLock lock(heap_);
  return heap_.pool.frameworks().add(stream, lasting);
}

void Ranges::drain() {
  std::vector<Slot> postponed;
  LaneId aside;
  {
    const HeapLock lock(heap_);
    if (!heap_.usable() || !heap_.pool.may_unmap()) return;
    if (!heap_.pool.withholds(0) && !heap_.recycler.withholds()) return;
    postponed = heap_.recycler.begin_drain();
    aside = heap_.pool.set_aside();
  }
  heap_.device->await_all();
  const HeapLock lock(heap_);
  if (!heap_.usable()) return;
  heap_.pool.share(aside);
  heap_.recycler.finish_drain(postponed);
}

bool Ranges::drain_helps(Stream stream) {
  const HeapLock lock(heap_);
  return heap_.pool.withholds(stream) || heap_.recycler.withholds();
}

bool Ranges::drain_due() {
  const HeapLock lock(heap_);
  return heap_.recycler.awaits_drain() || heap_.pool.crowded();
}

void Ranges::empty_quarantine() {
  const HeapLock lock(heap_);
  if (heap_.usable()) heap_.recycler.shrink_quarantine(0);
}

std::vector<Stream> Ranges::awaited_streams() {
  const HeapLock lock(heap_);
  return heap_.recycler.awaited();
}

void Ranges::pause() {
  const HeapLock lock(heap_);
  if (!heap_.usable()) return;
  if (!heap_.pool.may_unmap()) throw CaptureError("an arena cannot be paused during a capture");
  heap_.pool.set_paused(true);
}

std::vector<Span> Ranges::contents() {
  const HeapLock lock(heap_);
  std::vector<Span> spans = heap_.pool.held_by_captures();
  heap_.blocks.for_each([&](Slot slot) {
    const Block& block = heap_.blocks[slot];
    if (!block.node) return;
    const Span whole = heap_.pool.span(block.node);
    if (heap_.pool.held(block.lane)) {
      spans.push_back(whole);
    } else if (block.fate == Fate::kLive) {
      // With their padding, neighbouring blocks are copied in one piece.
      const u64 size = heap_.sanitizer ? block.size : align_up(block.size);
      spans.push_back({block.address, std::min(block.address + size, whole.end)});
    }
  });
  return spans;
}

void Ranges::restore_poison(const std::vector<Span>& segments) {
  const HeapLock lock(heap_);
  if (!heap_.usable() || !heap_.poison) return;
  for (const Span segment : segments) heap_.device->fill(segment, heap_.own_stream);
  if (!heap_.sanitizer) return;
  for (const Span segment : segments) heap_.device->finish_fills(segment);
  heap_.blocks.for_each([&](Slot slot) {
    const Block& block = heap_.blocks[slot];
    if (!block.node || !(block.flags & kGuarded)) return;
    heap_.sanitizer->write_guards(heap_.blocks.info(slot), heap_.pool.span(block.node),
                                  heap_.own_stream);
  });
}

void Ranges::resume() {
  const HeapLock lock(heap_);
  if (!heap_.usable()) return;
  heap_.pool.set_paused(false);
  heap_.recycler.collect(false);
}

bool Ranges::paused() {
  const HeapLock lock(heap_);
  return heap_.pool.paused();
}

}  // namespace arena
