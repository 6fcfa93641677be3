#include "heap/growth.h"

#include <algorithm>

namespace arena {
namespace {

constexpr size_t kSampleSize = 32;

}  // namespace

std::pair<u64, u64> Growth::now() {
  const HeapLock lock(heap_);
  return {heap_.sites.clock(), heap_.counters->step};
}

void Growth::set_alarm(u64 clock) {
  const HeapLock lock(heap_);
  heap_.sites.set_alarm(clock);
}

std::vector<Climb> Growth::take_news() {
  const HeapLock lock(heap_);
  return heap_.sites.take_news();
}

std::vector<Climb> Growth::climbs() {
  const HeapLock lock(heap_);
  return heap_.sites.climbs();
}

std::vector<SiteTotal> Growth::totals() {
  const HeapLock lock(heap_);
  return heap_.sites.totals();
}

std::vector<KeptBlock> Growth::sample(SiteId site, u64 since) {
  const HeapLock lock(heap_);
  if (!heap_.usable()) return {};
  std::vector<std::pair<u64, Slot>> by_age;
  heap_.blocks.for_each([&](Slot slot) {
    const Detail& detail = heap_.blocks.detail(slot);
    const bool live = heap_.blocks[slot].fate == Fate::kLive;
    if (live && detail.born_site == site && detail.born_clock >= since) {
      by_age.emplace_back(detail.born_clock, slot);
    }
  });
  std::sort(by_age.begin(), by_age.end());
  const size_t first = by_age.size() / 8, count = (by_age.size() * 3 + 3) / 4 - first;
  const size_t taken = std::min(count, kSampleSize);
  std::vector<KeptBlock> found;
  for (size_t n = 0; n < taken; ++n) {
    const Block& block = heap_.blocks[by_age[first + n * count / taken].second];
    const bool framework = block.flags & kFramework;
    found.push_back({block.address, block.size, framework});
    // Another process may read a storage, and the newest of a few blocks may not be filled yet.
    if (framework && by_age.size() >= 4) {
      heap_.sites.watch(site, {block.address, block.address + block.size},
                        !heap_.device->queues_work);
    }
  }
  return found;
}

std::vector<SiteId> Growth::sites_at(const std::vector<u64>& addresses) {
  const HeapLock lock(heap_);
  std::vector<SiteId> found;
  for (const u64 address : addresses) {
    const auto entry = heap_.by_address.find(address);
    found.push_back(entry == heap_.by_address.end() ? 0
                                                    : heap_.blocks.detail(entry->second).born_site);
  }
  return found;
}

}  // namespace arena
