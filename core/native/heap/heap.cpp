#include "heap/heap.h"

#include <algorithm>
#include <set>

namespace arena {
namespace {

constexpr u64 kMaxBacklog = 1 << 14;  // of unread checks or trace events

}  // namespace

NodeId Heap::place_slowly(u64 bytes, LaneId lane) {
  heap_.recycler.collect(false);
  heap_.recycler.relieve(heap_.pool.stream_of(lane));
  if (const NodeId node = heap_.pool.take(bytes, lane, true)) return node;
  if (const NodeId node = heap_.pool.borrow(bytes, lane)) return node;
  heap_.recycler.collect(true);
  heap_.pool.gather(lane);
  return heap_.pool.take(bytes, lane, true);
}

Placed Heap::alloc(const Request& request) {
  const HeapLock lock(heap_);
  if (!heap_.usable()) return {};
  if (request.forgotten) heap_.blocks.unreference(static_cast<Slot>(request.forgotten));
  const bool stream_owned = request.flags & kFramework && heap_.device->queues_work;
  if (stream_owned && !heap_.pool.frameworks().contains(request.stream)) return {};
  NodeId node = kNone;
  LaneId lane = 0;
  u64 address = 0;
  if (request.size) {
    const u64 bytes = heap_.footprint(request.size);
    lane = heap_.pool.lane_for(request.stream, request.space, request.announces_captures);
    node = heap_.pool.take(bytes, lane);
    // Finding more room may queue work, which another library's capture would forbid.
    if (!node && request.announces_captures)
      lane = heap_.pool.lane_for(request.stream, request.space);
    if (!node && !(node = place_slowly(bytes, lane))) return {};
    const Span whole = heap_.pool.span(node);
    if (heap_.poison && !request.contents.zeroed) heap_.device->finish_fills(whole);
    address = heap_.sanitizer ? heap_.sanitizer->address_in(whole, request.size, request.contents)
                              : whole.begin;
  }

  const Slot slot = heap_.blocks.acquire();
  Block& block = heap_.blocks[slot];
  block.address = address;
  block.size = request.size;
  block.stream = request.stream;
  block.node = node;
  block.references = 2;
  block.pins = 0;
  block.lane = lane;
  block.flags = request.flags | (stream_owned ? kStreamOwned : 0);
  block.fate = Fate::kLive;
  heap_.blocks.link(slot, heap_.list_for(request.flags, heap_.find_scope(request.scope)));
  if (request.flags & kFramework) ++heap_.holders;
  if (request.flags & kByAddress) heap_.by_address.emplace(address, slot);

  Counters& counters = *heap_.counters;
  counters.live_bytes += align_up(request.size);
  counters.peak_live_bytes = std::max(counters.peak_live_bytes, counters.live_bytes);
  heap_.recent_peak = std::max(heap_.recent_peak, counters.live_bytes);
  ++counters.live_blocks;
  ++counters.allocations;

  if (!heap_.sanitizer && !heap_.recording) return {heap_.blocks.id(slot), address, false};
  note_birth(slot, request);
  return {heap_.blocks.id(slot), address, needs_attention()};
}

void Heap::note_birth(Slot slot, const Request& request) {
  const SiteId site = request.site;
  Detail& detail = heap_.blocks.edit_detail(slot);
  Block& block = heap_.blocks[slot];
  detail.born_site = site;
  detail.born_step = static_cast<u32>(heap_.counters->step);
  heap_.trace(TraceEvent::kAlloc, heap_.blocks.id(slot),
              {block.address, block.address + block.size}, site);
  if (!heap_.sanitizer || !block.node) return;
  heap_.sites.born(site, block.size);
  detail.born_clock = heap_.sites.clock();
  if (heap_.pool.held(block.lane) || heap_.pool.frozen(block.stream)) {
    heap_.sanitizer->admit_unguarded(heap_.blocks.info(slot), heap_.pool.span(block.node));
  } else {
    block.flags |= kGuarded;
    heap_.sanitizer->admit(heap_.blocks.info(slot), heap_.pool.span(block.node), block.stream,
                           request.contents, request.space == Space::kPrivate);
  }
}

bool Heap::needs_attention() const {
  return heap_.events.size() >= kMaxBacklog || heap_.sites.has_news() ||
         (heap_.sanitizer &&
          (heap_.sanitizer->has_findings() || heap_.sanitizer->backlog() >= kMaxBacklog));
}

void Heap::request_end(Slot slot, Fate fate, SiteId site) {
  if (heap_.blocks[slot].pins) {
    heap_.blocks[slot].flags |= kFreeOnUnpin;
  } else {
    heap_.end(slot, fate, site);
  }
}

bool Heap::free(BlockId id, SiteId site) {
  const HeapLock lock(heap_);
  if (heap_.inert) return true;
  const Slot slot = heap_.find_live(id);
  if (slot) {
    request_end(slot, Fate::kFreed, site);
  } else {
    ++heap_.counters->stale_frees;
  }
  return !slot || heap_.blocks[slot].fate != Fate::kLive;
}

bool Heap::disown(Slot slot, SiteId site) {
  Block& block = heap_.blocks[slot];
  const bool framework = block.flags & kFramework;
  block.flags &= ~(kFramework | kByAddress);
  if (block.fate == Fate::kLive) {
    request_end(slot, Fate::kDropped, site);
  } else if (framework && !heap_.closed) {
    ++heap_.counters->stale_frees;
    heap_.recycler.last_view_gone(slot);
    heap_.recycler.retire_remnant(slot);
  }
  heap_.blocks.unreference(slot);
  return framework && !--heap_.holders && heap_.closed;
}

bool Heap::drop(BlockId id, SiteId site) {
  const HeapLock lock(heap_);
  const Slot slot = heap_.inert ? kNone : heap_.blocks.find(id);
  return slot && disown(slot, site);
}

std::optional<bool> Heap::drop_address(u64 address, SiteId site) {
  const HeapLock lock(heap_);
  const auto entry = heap_.by_address.find(address);
  if (entry == heap_.by_address.end()) return std::nullopt;
  const Slot slot = entry->second;
  heap_.by_address.erase_fast(entry);
  return !heap_.inert && disown(slot, site);
}

bool Heap::has_news() {
  const HeapLock lock(heap_);
  return needs_attention();
}

bool Heap::has_findings() {
  const HeapLock lock(heap_);
  return !heap_.inert && heap_.sanitizer && heap_.sanitizer->has_findings();
}

bool Heap::alive(BlockId id) {
  const HeapLock lock(heap_);
  return heap_.find_live(id);
}

bool Heap::add_view(BlockId id, std::optional<SiteId> site) {
  const HeapLock lock(heap_);
  const Slot slot = heap_.find_live(id);
  if (!slot) return false;
  Detail& detail = heap_.blocks.edit_detail(slot);
  ++detail.views;
  ++heap_.blocks[slot].references;
  ++heap_.holders;
  if (site) {
    detail.view_site = *site;
    heap_.blocks[slot].flags |= kViewed;
  }
  return true;
}

bool Heap::drop_view(BlockId id) {
  const HeapLock lock(heap_);
  const Slot slot = heap_.inert ? kNone : heap_.blocks.find(id);
  if (!slot || !heap_.blocks.detail(slot).views) return false;
  if (!--heap_.blocks.edit_detail(slot).views) heap_.recycler.last_view_gone(slot);
  heap_.blocks.unreference(slot);
  return !--heap_.holders && heap_.closed;
}

void Heap::pin(BlockId id) {
  const HeapLock lock(heap_);
  Block& block = heap_.blocks[heap_.require_live(id)];
  if (!block.pins++) heap_.counters->pinned_bytes += align_up(block.size);
}

void Heap::unpin(BlockId id, SiteId site) {
  const HeapLock lock(heap_);
  const Slot slot = heap_.require_live(id);
  Block& block = heap_.blocks[slot];
  if (!block.pins) throw std::invalid_argument("unpin without a matching pin");
  if (--block.pins) return;
  heap_.counters->pinned_bytes -= align_up(block.size);
  if (block.flags & kFreeOnUnpin) heap_.end(slot, Fate::kFreed, site);
}

void Heap::persist(BlockId id) {
  const HeapLock lock(heap_);
  const Slot slot = heap_.require_live(id);
  heap_.blocks.unlink(slot);
  heap_.blocks[slot].flags |= kPersistent;
}

void Heap::add_stream(Slot slot, Stream stream) {
  if (stream == heap_.blocks[slot].stream) return;
  std::vector<Stream>& streams = heap_.blocks.edit_detail(slot).streams;
  if (std::find(streams.begin(), streams.end(), stream) == streams.end()) streams.push_back(stream);
  heap_.blocks[slot].flags |= kManyStreams;
}

void Heap::record_stream(BlockId id, Stream stream) {
  const HeapLock lock(heap_);
  add_stream(heap_.require_live(id), stream);
}

void Heap::record_stream_at(u64 address, Stream stream) {
  const HeapLock lock(heap_);
  const auto entry = heap_.by_address.find(address);
  if (entry == heap_.by_address.end() || heap_.blocks[entry->second].fate != Fate::kLive) return;
  add_stream(entry->second, stream);
  if (stream != kDefaultStream || !heap_.usable()) return;
  // Every GPU's default stream has the same handle, and PyTorch does not say which one it means.
  for (const Stream peer : heap_.device->peer_default_streams()) add_stream(entry->second, peer);
}

std::optional<BlockInfo> Heap::info(BlockId id) {
  const HeapLock lock(heap_);
  const Slot slot = heap_.blocks.find(id);
  return slot ? std::optional(heap_.describe(slot)) : std::nullopt;
}

bool Heap::ever_issued(BlockId id) {
  const HeapLock lock(heap_);
  return heap_.blocks.ever_issued(id);
}

std::optional<u64> Heap::size_at(u64 address) {
  const HeapLock lock(heap_);
  const auto entry = heap_.by_address.find(address);
  return entry == heap_.by_address.end() ? std::nullopt
                                         : std::optional(heap_.blocks[entry->second].size);
}

std::vector<Stream> Heap::streams_of(BlockId id) {
  const HeapLock lock(heap_);
  const Slot slot = heap_.require_live(id);
  std::vector<Stream> streams = heap_.blocks.detail(slot).streams;
  streams.insert(streams.begin(), heap_.blocks[slot].stream);
  return streams;
}

std::vector<Stream> Heap::known_streams() {
  const HeapLock lock(heap_);
  std::set<Stream> streams;
  const auto add = [&](const std::vector<Stream>& more) {
    for (const Stream stream : more) streams.insert(heap_.pool.frameworks().or_every(stream));
  };
  add(heap_.pool.streams());
  if (heap_.sanitizer) add(heap_.sanitizer->streams());
  heap_.blocks.for_each([&](Slot slot) {
    const Block& block = heap_.blocks[slot];
    add({block.stream});  // no lane names it on the host, or if it is empty
    for (const Stream stream : heap_.blocks.detail(slot).streams) {
      // Nothing keeps alive a stream that a framework has only recorded.
      const bool unheld = block.flags & kStreamOwned && !heap_.pool.frameworks().contains(stream);
      add({unheld ? kEveryStream : stream});
    }
  });
  streams.erase(0);
  return {streams.begin(), streams.end()};
}

bool Heap::capturing(Stream stream) {
  const HeapLock lock(heap_);
  return heap_.usable() && !heap_.pool.paused() &&
         (stream == kEveryStream ? !heap_.pool.may_unmap() : heap_.pool.frozen(stream));
}

void Heap::collect() {
  const HeapLock lock(heap_);
  if (heap_.usable()) heap_.recycler.collect(false);
}

std::vector<Span> Heap::close(SiteId site) {
  const HeapLock lock(heap_);
  if (!heap_.usable()) return {};
  heap_.device->close();
  heap_.closed = true;
  heap_.counters.move_to(nullptr);
  heap_.blocks.for_each([&](Slot slot) {
    Block& block = heap_.blocks[slot];
    block.pins = 0;
    if (block.fate == Fate::kLive && !(block.flags & kFramework))
      heap_.end(slot, Fate::kClosed, site);
  });
  heap_.counters->pinned_bytes = heap_.counters->quarantined_bytes =
      heap_.counters->largest_free_bytes = 0;
  heap_.counters->reserved_bytes = heap_.counters->segments = 0;
  return heap_.held_spans();
}

u64 Heap::holders() {
  const HeapLock lock(heap_);
  return heap_.holders;
}

int Heap::take_device_error() {
  const HeapLock lock(heap_);
  return heap_.device->take_error();
}

}  // namespace arena
