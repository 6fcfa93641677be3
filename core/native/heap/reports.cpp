#include "heap/reports.h"

#include <utility>

namespace arena {

void Reports::record(bool on) {
  const HeapLock lock(heap_);
  heap_.recording = on;
}

std::vector<TraceEvent> Reports::take_events() {
  const HeapLock lock(heap_);
  return std::exchange(heap_.events, {});
}

std::vector<BlockInfo> Reports::blocks_at(u64 address) {
  const HeapLock lock(heap_);
  std::vector<BlockInfo> found;
  heap_.blocks.for_each([&](Slot slot) {
    if (address - heap_.blocks[slot].address < heap_.blocks[slot].size)
      found.push_back(heap_.describe(slot));
  });
  const BlockInfo* last = heap_.sanitizer ? heap_.sanitizer->last_tenant(address) : nullptr;
  if (last && !heap_.blocks.find(last->id)) found.push_back(*last);
  return found;
}

BlockId Reports::framework_block(u64 start) {
  const HeapLock lock(heap_);
  const auto entry = heap_.by_address.find(start);
  if (entry == heap_.by_address.end()) return 0;
  return heap_.blocks[entry->second].fate == Fate::kLive ? heap_.describe(entry->second).id : 0;
}

bool Reports::dead_at(u64 address) {
  const HeapLock lock(heap_);
  heap_.sites.note_operand(address);
  return heap_.sanitizer && heap_.sanitizer->last_tenant(address);
}

std::vector<BlockInfo> Reports::live_blocks(BlockId after, size_t most) {
  const HeapLock lock(heap_);
  std::vector<BlockInfo> found;
  const size_t first = size_t{static_cast<Slot>(after)} + 1;
  for (size_t slot = first; slot < heap_.blocks.size() && found.size() < most; ++slot) {
    const Block& block = heap_.blocks[slot];
    if (block.references && block.fate == Fate::kLive) found.push_back(heap_.describe(slot));
  }
  return found;
}

std::vector<BlockInfo> Reports::stale_blocks() {
  const HeapLock lock(heap_);
  std::vector<BlockInfo> found;
  heap_.blocks.for_each([&](Slot slot) {
    const bool dead = heap_.blocks[slot].fate != Fate::kLive;
    if (dead && heap_.blocks.has_holder(slot)) found.push_back(heap_.describe(slot));
  });
  return found;
}

Counters Reports::counters() {
  const HeapLock lock(heap_);
  if (heap_.usable()) heap_.refresh_counters();
  return *heap_.counters;
}

void Reports::reset_peaks() {
  const HeapLock lock(heap_);
  heap_.counters->peak_live_bytes = heap_.counters->live_bytes;
  heap_.counters->peak_reserved_bytes = heap_.counters->reserved_bytes;
}

void Reports::show_counters(Counters* page) {
  const HeapLock lock(heap_);
  heap_.counters.move_to(heap_.usable() ? page : nullptr);
}

}  // namespace arena
