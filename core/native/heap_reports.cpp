// Heap: what it can tell about itself.
#include <set>
#include <utility>

#include "heap.h"

namespace arena {

void Heap::check_all(SiteId site) {
  const Lock lock(*this);
  if (!sanitizer_ || !usable()) return;
  if (pool_.frozen(stream_)) throw CaptureError("memory cannot be checked during a capture");
  recycler_.collect(true);
  pool_.for_each_free([&](Span span, Stream on) { sanitizer_->check_free(span, on, site); });
  recycler_.check_quarantine(site);
  blocks_.for_each([&](Slot slot) {
    const Block& block = blocks_[slot];
    if (block.fate == Fate::kLive && block.flags & kGuarded) {
      const Stream stream = pool_.frameworks().or_home(block.stream);
      sanitizer_->check_guards(describe(slot), pool_.span(block.node), stream, site);
    }
  });
}

std::pair<u64, std::vector<Stream>> Heap::queued_checks() {
  const Lock lock(*this);
  if (!sanitizer_) return {};
  std::vector<Stream> streams = sanitizer_->streams();
  for (Stream& stream : streams) stream = pool_.frameworks().or_every(stream);
  return {sanitizer_->queued(), streams};
}

std::vector<Corruption> Heap::harvest(u64 through) {
  const Lock lock(*this);
  if (!sanitizer_) return {};
  if (usable()) sanitizer_->harvest(through);
  return sanitizer_->take_findings();
}

std::vector<Leak> Heap::leaks() {
  const Lock lock(*this);
  return sanitizer_ ? sanitizer_->leaks(counters_->step) : std::vector<Leak>{};
}

void Heap::record(bool on) {
  const Lock lock(*this);
  recording_ = on;
}

std::vector<TraceEvent> Heap::take_events() {
  const Lock lock(*this);
  return std::exchange(events_, {});
}

BlockInfo Heap::describe(Slot slot) {
  BlockInfo info = blocks_.info(slot);
  const ListId list = blocks_[slot].list;
  if (list >= kFirstScopeList) info.scope = scopes_[list - kFirstScopeList].label;
  return info;
}

std::optional<BlockInfo> Heap::info(BlockId id) {
  const Lock lock(*this);
  const Slot slot = blocks_.find(id);
  return slot ? std::optional(describe(slot)) : std::nullopt;
}

bool Heap::ever_issued(BlockId id) {
  const Lock lock(*this);
  return blocks_.ever_issued(id);
}

std::optional<u64> Heap::size_at(u64 address) {
  const Lock lock(*this);
  const auto entry = by_address_.find(address);
  return entry == by_address_.end() ? std::nullopt : std::optional(blocks_[entry->second].size);
}

std::vector<BlockInfo> Heap::blocks_at(u64 address) {
  const Lock lock(*this);
  std::vector<BlockInfo> found;
  blocks_.for_each([&](Slot slot) {
    if (address - blocks_[slot].address < blocks_[slot].size) found.push_back(describe(slot));
  });
  const BlockInfo* last = sanitizer_ ? sanitizer_->last_tenant(address) : nullptr;
  if (last && !blocks_.find(last->id)) found.push_back(*last);
  return found;
}

std::vector<BlockInfo> Heap::live_blocks() {
  const Lock lock(*this);
  std::vector<BlockInfo> found;
  blocks_.for_each([&](Slot slot) {
    if (blocks_[slot].fate == Fate::kLive) found.push_back(describe(slot));
  });
  return found;
}

std::vector<BlockInfo> Heap::stale_blocks() {
  const Lock lock(*this);
  std::vector<BlockInfo> found;
  blocks_.for_each([&](Slot slot) {
    const Block& block = blocks_[slot];
    const bool held = block.flags & kFramework || blocks_.detail(slot).views;
    if (held && block.fate != Fate::kLive) found.push_back(describe(slot));
  });
  return found;
}

std::vector<Stream> Heap::streams_of(BlockId id) {
  const Lock lock(*this);
  const Slot slot = require_live(id);
  std::vector<Stream> streams = blocks_.detail(slot).streams;
  streams.insert(streams.begin(), blocks_[slot].stream);
  return streams;
}

std::vector<Stream> Heap::awaited_streams() {
  const Lock lock(*this);
  return recycler_.awaited();
}

std::vector<Stream> Heap::known_streams() {
  const Lock lock(*this);
  std::set<Stream> streams;
  const auto add = [&](const std::vector<Stream>& more) {
    for (const Stream stream : more) streams.insert(pool_.frameworks().or_every(stream));
  };
  add(pool_.streams());
  if (sanitizer_) add(sanitizer_->streams());
  blocks_.for_each([&](Slot slot) {
    const Block& block = blocks_[slot];
    add({block.stream});  // no lane names it on the host, or if it is empty
    for (const Stream stream : blocks_.detail(slot).streams) {
      // Nothing keeps alive a stream that a framework has only recorded.
      const bool unheld = block.flags & kStreamOwned && !pool_.frameworks().contains(stream);
      add({unheld ? kEveryStream : stream});
    }
  });
  streams.erase(0);
  return {streams.begin(), streams.end()};
}

// For the figures that cost too much to keep exact at every allocation.
void Heap::refresh_counters() {
  recycler_.merge_staged();
  counters_->largest_free_bytes = pool_.largest_free();
  if (counters_->capturing) pool_.frozen(stream_);  // notices that a detected capture has ended
}

Counters Heap::counters() {
  const Lock lock(*this);
  if (usable()) refresh_counters();
  return *counters_;
}

void Heap::reset_peaks() {
  const Lock lock(*this);
  counters_->peak_live_bytes = counters_->live_bytes;
  counters_->peak_reserved_bytes = counters_->reserved_bytes;
}

void Heap::show_counters(Counters* page) {
  const Lock lock(*this);
  counters_.move_to(usable() ? page : nullptr);
}

int Heap::take_device_error() {
  const Lock lock(*this);
  return device_->take_error();
}

}  // namespace arena
