// Heap: the birth and death of single blocks.
#include <algorithm>

#include "heap.h"

namespace arena {
namespace {

constexpr u64 kMaxBacklog = 1 << 14;  // of unread checks or trace events

}  // namespace

u64 Heap::footprint(u64 size) const {
  const u64 unit = device_->alignment;
  return sanitizer_ ? unit + align_up(size + kMinBackGuard, unit) : align_up(size, unit);
}

NodeId Heap::place_slowly(u64 bytes, LaneId lane) {
  recycler_.collect(false);
  recycler_.relieve(pool_.stream_of(lane));
  if (const NodeId node = pool_.take(bytes, lane, true)) return node;
  if (const NodeId node = pool_.borrow(bytes, lane)) return node;
  recycler_.collect(true);
  pool_.gather(lane);
  return pool_.take(bytes, lane, true);
}

Placed Heap::alloc(const Request& request) {
  const Lock lock(*this);
  if (!usable()) return {};
  if (request.forgotten) blocks_.unreference(static_cast<Slot>(request.forgotten));
  const bool stream_owned = request.flags & kFramework && device_->queues_work;
  if (stream_owned && !pool_.frameworks().contains(request.stream)) return {};
  NodeId node = kNone;
  LaneId lane = 0;
  u64 address = 0;
  if (request.size) {
    const u64 bytes = footprint(request.size);
    lane = pool_.lane_for(request.stream, request.space);
    node = recycler_.unpark(bytes, lane);
    if (!node) node = pool_.take(bytes, lane);
    if (!node && !(node = place_slowly(bytes, lane))) return {};
    address = pool_.span(node).begin + (sanitizer_ ? device_->alignment : 0);
  }

  const Slot slot = blocks_.acquire();
  Block& block = blocks_[slot];
  block.address = address;
  block.size = request.size;
  block.stream = request.stream;
  block.node = node;
  block.references = 2;
  block.pins = 0;
  block.lane = lane;
  block.flags = request.flags | (stream_owned ? kStreamOwned : 0);
  block.fate = Fate::kLive;
  blocks_.link(slot, list_for(request.flags, find_scope(request.scope)));
  if (request.flags & kFramework) ++holders_;
  if (request.flags & kByAddress) by_address_.emplace(address, slot);

  Counters& counters = *counters_;
  counters.live_bytes += align_up(request.size);
  counters.peak_live_bytes = std::max(counters.peak_live_bytes, counters.live_bytes);
  ++counters.live_blocks;
  ++counters.allocations;

  if (!sanitizer_ && !recording_) {
    const bool by_numpy = request.space == Space::kPrivate && request.flags & kByAddress;
    if (by_numpy && !poison_ && !request.scope) newest_.offer(address, request.size);
    return {blocks_.id(slot), address, false};
  }
  note_birth(slot, request.site);
  return {blocks_.id(slot), address, needs_attention()};
}

void Heap::note_birth(Slot slot, SiteId site) {
  Detail& detail = blocks_.edit_detail(slot);
  Block& block = blocks_[slot];
  detail.born_site = site;
  detail.born_step = static_cast<u32>(counters_->step);
  trace(TraceEvent::kAlloc, blocks_.id(slot), {block.address, block.address + block.size}, site);
  if (!sanitizer_ || !block.node) return;
  sanitizer_->count(site, static_cast<std::int64_t>(align_up(block.size)));
  if (pool_.held(block.lane) || pool_.frozen(block.stream)) {
    sanitizer_->forget(pool_.span(block.node));
  } else {
    sanitizer_->check_reused(pool_.span(block.node), block.stream, site);
    block.flags |= kGuarded;
  }
}

bool Heap::needs_attention() const {
  return events_.size() >= kMaxBacklog ||
         (sanitizer_ && (sanitizer_->has_findings() || sanitizer_->backlog() >= kMaxBacklog));
}

void Heap::end(Slot slot, Fate fate, SiteId site) {
  Block& block = blocks_[slot];
  Counters& counters = *counters_;
  const u64 bytes = align_up(block.size);
  blocks_.unlink(slot);
  block.fate = fate;
  block.died_step = static_cast<u32>(counters.step);
  counters.live_bytes -= bytes;
  --counters.live_blocks;
  if (block.flags & kSurvivor) {
    --counters.survivors;
    counters.survivor_bytes -= bytes;
  }
  if (sanitizer_ || recording_) {
    Detail& detail = blocks_.edit_detail(slot);
    detail.died_site = site;
    if (sanitizer_) sanitizer_->count(detail.born_site, -static_cast<std::int64_t>(bytes));
    trace(TraceEvent::kFree, blocks_.id(slot), {block.address, block.address + block.size}, site);
  }
  if (!closed_) recycler_.retire(slot);
  blocks_.unreference(slot);
}

void Heap::request_end(Slot slot, Fate fate, SiteId site) {
  if (blocks_[slot].pins) {
    blocks_[slot].flags |= kFreeOnUnpin;
  } else {
    end(slot, fate, site);
  }
}

bool Heap::free(BlockId id, SiteId site) {
  const Lock lock(*this);
  if (inert_) return true;
  const Slot slot = blocks_.find_to_end(id);
  if (slot && blocks_[slot].fate == Fate::kLive) {
    request_end(slot, Fate::kFreed, site);
  } else {
    ++counters_->stale_frees;
  }
  return !slot || blocks_[slot].fate != Fate::kLive;
}

bool Heap::disown(Slot slot, SiteId site) {
  Block& block = blocks_[slot];
  const bool framework = block.flags & kFramework;
  block.flags &= ~(kFramework | kByAddress);
  if (block.fate == Fate::kLive) {
    request_end(slot, framework ? Fate::kFreed : Fate::kDropped, site);
  } else if (framework && !closed_) {
    ++counters_->stale_frees;
    recycler_.last_view_gone(slot);
    recycler_.retire_remnant(slot);
  }
  blocks_.unreference(slot);
  return framework && !--holders_ && closed_;
}

bool Heap::drop(BlockId id, SiteId site) {
  const Lock lock(*this);
  const Slot slot = inert_ ? kNone : blocks_.find_to_end(id);
  return slot && disown(slot, site);
}

std::optional<bool> Heap::drop_address(u64 address, SiteId site) {
  const Lock lock(*this);
  return disown_address(address, site);
}

void Heap::settle_newest() {
  if (const u64 address = newest_.withdraw()) disown_address(address, 0);
  counters_->allocations += newest_.take_reuses();
}

std::optional<bool> Heap::disown_address(u64 address, SiteId site) {
  const auto entry = by_address_.find(address);
  if (entry == by_address_.end()) return std::nullopt;
  const Slot slot = entry->second;
  by_address_.erase_fast(entry);
  return !inert_ && disown(slot, site);
}

bool Heap::alive(BlockId id) {
  const Lock lock(*this);
  const Slot slot = blocks_.find(id);
  return slot && !inert_ && blocks_[slot].fate == Fate::kLive;
}

Slot Heap::require_live(BlockId id) {
  const Slot slot = blocks_.find(id);
  if (!slot || inert_ || blocks_[slot].fate != Fate::kLive) {
    throw UseAfterFreeError("the block has been reclaimed");
  }
  return slot;
}

Slot Heap::add_holder(BlockId id) {
  const Slot slot = blocks_.find(id);
  if (!slot || inert_ || blocks_[slot].fate != Fate::kLive) return kNone;
  ++blocks_.edit_detail(slot).views;
  ++blocks_[slot].references;
  ++holders_;
  return slot;
}

bool Heap::add_view(BlockId id, SiteId site) {
  const Lock lock(*this);
  const Slot slot = add_holder(id);
  if (!slot) return false;
  blocks_.edit_detail(slot).view_site = site;
  blocks_[slot].flags |= kViewed;
  return true;
}

bool Heap::hold(BlockId id) {
  const Lock lock(*this);
  return add_holder(id);
}

bool Heap::drop_view(BlockId id) {
  const Lock lock(*this);
  const Slot slot = inert_ ? kNone : blocks_.find(id);
  if (!slot || !blocks_.detail(slot).views) return false;
  if (!--blocks_.edit_detail(slot).views) recycler_.last_view_gone(slot);
  blocks_.unreference(slot);
  return !--holders_ && closed_;
}

void Heap::pin(BlockId id) {
  const Lock lock(*this);
  Block& block = blocks_[require_live(id)];
  if (!block.pins++) counters_->pinned_bytes += align_up(block.size);
}

void Heap::unpin(BlockId id, SiteId site) {
  const Lock lock(*this);
  const Slot slot = require_live(id);
  Block& block = blocks_[slot];
  if (!block.pins) throw std::invalid_argument("unpin without a matching pin");
  if (--block.pins) return;
  counters_->pinned_bytes -= align_up(block.size);
  if (block.flags & kFreeOnUnpin) end(slot, Fate::kFreed, site);
}

void Heap::persist(BlockId id) {
  const Lock lock(*this);
  const Slot slot = require_live(id);
  blocks_.unlink(slot);
  blocks_[slot].flags |= kPersistent;
}

void Heap::add_stream(Slot slot, Stream stream) {
  if (stream == blocks_[slot].stream) return;
  std::vector<Stream>& streams = blocks_.edit_detail(slot).streams;
  if (std::find(streams.begin(), streams.end(), stream) == streams.end()) streams.push_back(stream);
  blocks_[slot].flags |= kManyStreams;
}

void Heap::record_stream(BlockId id, Stream stream) {
  const Lock lock(*this);
  add_stream(require_live(id), stream);
}

void Heap::record_stream_at(u64 address, Stream stream) {
  const Lock lock(*this);
  const auto entry = by_address_.find(address);
  if (entry == by_address_.end() || blocks_[entry->second].fate != Fate::kLive) return;
  add_stream(entry->second, stream);
  if (stream != kDefaultStream || !usable()) return;
  // Every GPU's default stream has the same handle, and PyTorch does not say which one it means.
  for (const Stream peer : device_->peer_default_streams()) add_stream(entry->second, peer);
}

}  // namespace arena
