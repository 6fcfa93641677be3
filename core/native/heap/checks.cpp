#include "heap/checks.h"

namespace arena {

void Checks::verify_all(SiteId site) {
  const HeapLock lock(heap_);
  if (!heap_.sanitizer || !heap_.usable()) return;
  if (heap_.pool.frozen(heap_.own_stream))
    throw CaptureError("memory cannot be checked during a capture");
  heap_.recycler.collect(true);
  heap_.pool.for_each_free(
      [&](Span span, Stream on) { heap_.sanitizer->check_free(span, on, site); });
  heap_.recycler.check_quarantine(site);
  heap_.blocks.for_each([&](Slot slot) {
    const Block& block = heap_.blocks[slot];
    if (block.fate == Fate::kLive && block.flags & kGuarded) {
      const Stream stream = heap_.pool.frameworks().or_home(block.stream);
      heap_.sanitizer->check_guards(heap_.describe(slot), heap_.pool.span(block.node), stream,
                                    site);
    }
  });
}

std::pair<u64, std::vector<Stream>> Checks::queued() {
  const HeapLock lock(heap_);
  if (!heap_.sanitizer) return {};
  std::vector<Stream> streams = heap_.sanitizer->streams();
  for (Stream& stream : streams) stream = heap_.pool.frameworks().or_every(stream);
  return {heap_.sanitizer->queued(), streams};
}

std::vector<Corruption> Checks::harvest(u64 through) {
  const HeapLock lock(heap_);
  if (!heap_.sanitizer) return {};
  if (heap_.usable()) heap_.sanitizer->harvest(through);
  return heap_.sanitizer->take_findings();
}

std::vector<Leak> Checks::leaks() {
  const HeapLock lock(heap_);
  return heap_.trends.leaks(heap_.counters->step);
}

}  // namespace arena
