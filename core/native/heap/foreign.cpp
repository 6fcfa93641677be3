#include "heap/foreign.h"

#include <algorithm>

namespace arena {

void Foreign::mapped(Span span) {
  const HeapLock lock(heap_);
  if (!heap_.usable() || !segments_.emplace(span.begin, span.end).second) return;
  Counters& counters = *heap_.counters;
  heap_.foreign_bytes += span.size();
  counters.reserved_bytes += span.size();
  counters.peak_reserved_bytes = std::max(counters.peak_reserved_bytes, counters.reserved_bytes);
  ++counters.segments;
  heap_.trace(TraceEvent::kGrow, 0, span, 0);
}

// An expandable segment is unmapped in other pieces than it was mapped in.
void Foreign::unmapped(Span span) {
  std::vector<Span> remains;
  {
    const HeapLock lock(heap_);
    if (!heap_.usable()) return;
    if (heap_.sanitizer) heap_.sanitizer->forget(span);
    auto next = segments_.lower_bound(span.end);
    while (next != segments_.begin() && std::prev(next)->second > span.begin) {
      const Span whole{std::prev(next)->first, std::prev(next)->second};
      segments_.erase(std::prev(next));
      heap_.foreign_bytes -= whole.size();
      heap_.counters->reserved_bytes -= whole.size();
      --heap_.counters->segments;
      heap_.trace(TraceEvent::kShrink, 0, whole, 0);
      if (whole.begin < span.begin) remains.push_back({whole.begin, span.begin});
      if (span.end < whole.end) remains.push_back({span.end, whole.end});
    }
  }
  for (const Span part : remains) mapped(part);
}

u64 Foreign::bytes() {
  const HeapLock lock(heap_);
  return heap_.foreign_bytes;
}

void Foreign::born(Span span, Stream stream, SiteId site) {
  const HeapLock lock(heap_);
  if (!heap_.usable()) return;
  end(span.begin, true);  // restoring a checkpoint of a pool may announce a block twice
  const Slot slot = heap_.blocks.acquire();
  Block& block = heap_.blocks[slot];
  block.address = span.begin;
  block.size = span.size();
  block.stream = stream;
  block.node = kNone;
  block.references = 2;
  block.pins = 0;
  block.lane = 0;
  block.flags = kFramework | kByAddress | kStreamOwned | kForeign;
  block.fate = Fate::kLive;
  heap_.blocks.link(slot, kNewborn);
  heap_.by_address.emplace(span.begin, slot);
  ++heap_.holders;

  Counters& counters = *heap_.counters;
  counters.live_bytes += align_up(span.size());
  counters.peak_live_bytes = std::max(counters.peak_live_bytes, counters.live_bytes);
  ++counters.live_blocks;
  ++counters.allocations;
  if (!heap_.sanitizer && !heap_.recording) return;

  Detail& detail = heap_.blocks.edit_detail(slot);
  detail.born_site = site;
  detail.born_step = static_cast<u32>(counters.step);
  heap_.trace(TraceEvent::kAlloc, heap_.blocks.id(slot), span, site);
  if (!heap_.sanitizer) return;
  heap_.sites.born(site, span.size());
  detail.born_clock = heap_.sites.clock();
  heap_.sanitizer->admit_unguarded(heap_.blocks.info(slot), span);
}

void Foreign::died(u64 address, bool reachable) {
  const HeapLock lock(heap_);
  if (!heap_.inert) end(address, reachable);
}

void Foreign::end(u64 address, bool reachable) {
  const auto entry = heap_.by_address.find(address);
  if (entry == heap_.by_address.end()) return;
  const Slot slot = entry->second;
  heap_.by_address.erase_fast(entry);
  Block& block = heap_.blocks[slot];
  block.flags &= ~(kFramework | kByAddress);
  --heap_.holders;
  heap_.end(slot, Fate::kDropped, 0);
  if (heap_.sanitizer && !reachable) {
    heap_.sanitizer->remember(heap_.blocks.info(slot), {address, address + block.size});
  }
  heap_.blocks.unreference(slot);
}

bool Foreign::poison_new(Span span, Stream stream) {
  const HeapLock lock(heap_);
  if (!heap_.poison || !heap_.usable()) return true;
  if (!heap_.pool.frameworks().contains(stream)) return false;
  poison(span, stream, !heap_.device->capture_of(stream));
  return true;
}

void Foreign::poison_freed(Span span, Stream stream) {
  const HeapLock lock(heap_);
  if (!heap_.poison || !heap_.usable()) return;
  const FrameworkStreams& streams = heap_.pool.frameworks();
  const bool lasting = streams.contains(stream) && !streams.may_be_destroyed(stream);
  poison(span, stream, lasting && !heap_.device->capture_of(stream) && streams.follows_all(stream));
}

// Allocators round sizes up, so a block owns the rest of its last word.
void Foreign::poison(Span span, Stream stream, bool safe) {
  if (safe) heap_.device->fill({span.begin, align_up(span.end, 4)}, stream);
  ++(safe ? heap_.counters->poison_fills : heap_.counters->skipped_fills);
}

}  // namespace arena
