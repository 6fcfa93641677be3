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
  heap_.sites.unwatched([&] {
    heap_.blocks.for_each([&](Slot slot) {
      const Block& block = heap_.blocks[slot];
      if (block.fate == Fate::kLive && block.flags & kGuarded) {
        const Stream stream = heap_.pool.frameworks().or_home(block.stream);
        heap_.sanitizer->check_live(heap_.describe(slot), heap_.pool.span(block.node), stream,
                                    site);
      }
    });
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
  return heap_.sites.leaks();
}

void Checks::scan_live_blocks() {
  heap_.sites.unwatched([&] {
    heap_.blocks.for_each([&](Slot slot) {
      const Block& block = heap_.blocks[slot];
      if (block.fate == Fate::kLive && block.flags & kGuarded)
        heap_.sanitizer->scan(heap_.blocks.info(slot));
    });
  });
}

std::vector<BadRead> Checks::bad_reads() {
  const HeapLock lock(heap_);
  if (!heap_.sanitizer || !heap_.sanitizer->tags.has_bad_reads()) return {};
  if (heap_.usable()) scan_live_blocks();  // the first tainted result may still be alive
  return heap_.sanitizer->tags.take_bad_reads();
}

bool Checks::is_tag(u64 bits) {
  const HeapLock lock(heap_);
  return heap_.sanitizer && heap_.sanitizer->tags.is_tag(bits);
}

void Checks::report_tag(u64 bits) {
  const HeapLock lock(heap_);
  if (heap_.sanitizer) heap_.sanitizer->tags.report(bits);
}

void Checks::enable_traps() {
  const HeapLock lock(heap_);
  if (!heap_.sanitizer || heap_.device->queues_work) {
    throw std::invalid_argument("traps need a host arena in debug mode");
  }
  heap_.sanitizer->traps.enable();
}

std::optional<BlockInfo> Checks::trap_at(u64 address) {
  const HeapLock lock(heap_);
  return heap_.sanitizer ? heap_.sanitizer->traps.at(address) : std::nullopt;
}

void Checks::lift_trap(u64 address) {
  const HeapLock lock(heap_);
  if (heap_.sanitizer) heap_.sanitizer->traps.lift(address);
}

u64 Checks::missed_traps() {
  const HeapLock lock(heap_);
  return heap_.sanitizer ? heap_.sanitizer->traps.missed() : 0;
}

}  // namespace arena
