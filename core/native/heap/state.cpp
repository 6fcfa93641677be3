#include "heap/state.h"

#include <pthread.h>

#include <set>

namespace arena {
namespace {

// Every heap in the process, so that none is halfway through a change at a fork. It is never
// destroyed, because a framework may free a tensor after static destructors have run.
struct Registry {
  std::mutex mutex;
  std::set<HeapState*> heaps;
};

Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

void before_fork() {
  registry().mutex.lock();
  for (HeapState* heap : registry().heaps) heap->mutex.lock();
}

void after_fork_in_parent() {
  for (HeapState* heap : registry().heaps) heap->mutex.unlock();
  registry().mutex.unlock();
}

void after_fork_in_child() {
  for (HeapState* heap : registry().heaps) {
    heap->inert = true;
    heap->counters.move_to(nullptr);
  }
  after_fork_in_parent();
}

}  // namespace

HeapState::HeapState(std::unique_ptr<Device> its_device, const HeapOptions& options)
    : poison(options.poison || options.debug),
      own_stream(options.stream),
      device(std::move(its_device)),
      blocks(options.seed),
      pool(*device, counters, options.stream, poison),
      sanitizer(options.debug ? std::make_unique<Sanitizer>(*device, counters) : nullptr),
      recycler(*device, blocks, pool, counters, sanitizer.get(), poison, options.quarantine_bytes),
      scopes(1) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
  const std::lock_guard lock(registry().mutex);
  registry().heaps.insert(this);
}

HeapState::~HeapState() {
  const std::lock_guard lock(registry().mutex);
  registry().heaps.erase(this);
}

u64 HeapState::footprint(u64 size) const {
  return sanitizer ? sanitizer->footprint(size) : align_up(size, device->alignment);
}

Slot HeapState::require_live(BlockId id) {
  if (const Slot slot = find_live(id)) return slot;
  throw UseAfterFreeError("the block has been reclaimed");
}

u32 HeapState::find_scope(ScopeId id) const {
  if (id == kAnyScope) return reclaiming.empty() ? kNone : reclaiming.back();
  const u32 index = static_cast<u32>(id);
  const bool open = index < scopes.size() && scopes[index].serial == id >> 32 && id >> 32;
  return open ? index : kNone;
}

ListId HeapState::list_for(u16 flags, u32 scope) const {
  if (flags & kPersistent) return kNoList;
  if (!(flags & kFramework)) return scope ? list_of(scope) : kLoose;
  while (scope && !scopes[scope].reclaim) scope = scopes[scope].parent;
  return scope ? list_of(scope) : kNewborn;
}

void HeapState::end(Slot slot, Fate fate, SiteId site) {
  Block& block = blocks[slot];
  const u64 bytes = align_up(block.size);
  blocks.unlink(slot);
  block.fate = fate;
  block.died_step = static_cast<u32>(counters->step);
  counters->live_bytes -= bytes;
  --counters->live_blocks;
  if (block.flags & kSurvivor) {
    --counters->survivors;
    counters->survivor_bytes -= bytes;
  }
  if (sanitizer || recording) {
    Detail& detail = blocks.edit_detail(slot);
    detail.died_site = site;
    if (sanitizer) sites.died(detail.born_site, {block.address, block.address + block.size});
    trace(TraceEvent::kFree, blocks.id(slot), {block.address, block.address + block.size}, site);
  }
  if (!closed) recycler.retire(slot);
  blocks.unreference(slot);
}

BlockInfo HeapState::describe(Slot slot) {
  BlockInfo info = blocks.info(slot);
  const ListId list = blocks[slot].list;
  if (list >= kFirstScopeList) info.scope = scopes[list - kFirstScopeList].label;
  return info;
}

std::vector<Span> HeapState::held_spans() {
  std::vector<Span> held;
  if (!holders) return held;
  blocks.for_each([&](Slot slot) {
    const Block& block = blocks[slot];
    // Until the heap closes, a live block's node already keeps its memory from being withdrawn.
    if ((closed || block.fate != Fate::kLive) && blocks.has_holder(slot)) {
      held.push_back({block.address, block.address + block.size});
    }
  });
  return held;
}

// For the figures that cost too much to keep exact at every allocation.
void HeapState::refresh_counters() {
  counters->largest_free_bytes = pool.largest_free();
  if (counters->capturing) pool.frozen(own_stream);  // notices that a detected capture has ended
}

}  // namespace arena
