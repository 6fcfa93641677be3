#include "heap/scopes.h"

#include <algorithm>

namespace arena {

u32 Scopes::require_scope(ScopeId id) const {
  const u32 index = id == kAnyScope ? kNone : heap_.find_scope(id);
  if (!index) throw ScopeError("the scope is not open in this arena");
  return index;
}

ScopeId Scopes::enter(ScopeId parent_id, std::string name, bool step, bool reclaim) {
  const HeapLock lock(heap_);
  const u32 parent = parent_id ? require_scope(parent_id) : kNone;
  if (spare_scopes_.empty()) {
    spare_scopes_.push_back(static_cast<u32>(heap_.scopes.size()));
    heap_.scopes.emplace_back();
  }
  const u32 index = spare_scopes_.back();
  spare_scopes_.pop_back();
  if (!++scope_serial_) ++scope_serial_;
  const u32 depth = parent ? heap_.scopes[parent].label->depth + 1 : 0;
  auto label = std::make_shared<ScopeLabel>(ScopeLabel{std::move(name), depth});
  heap_.scopes[index] = {scope_serial_, parent, 0, step, reclaim, std::move(label)};
  heap_.blocks.open_list(list_of(index));
  if (parent) ++heap_.scopes[parent].children;
  if (reclaim) {
    heap_.reclaiming.push_back(index);
    ++heap_.reclaiming_count;
  }
  if (step) forget_newborn();
  return u64{scope_serial_} << 32 | index;
}

void Scopes::keep(ScopeId scope_id, BlockId id) {
  const HeapLock lock(heap_);
  const u32 scope = require_scope(scope_id);
  const Slot slot = heap_.require_live(id);
  if (heap_.blocks[slot].list < kFirstScopeList) return;
  // Only a block of this scope, or of one nested in it, is affected. It moves to this scope now.
  u32 owner = heap_.blocks[slot].list - kFirstScopeList;
  while (owner && owner != scope) owner = heap_.scopes[owner].parent;
  if (!owner) return;
  heap_.blocks.move(slot, list_of(scope));
  heap_.blocks[slot].flags |= kKept;
}

void Scopes::exit(ScopeId id, bool failed, SiteId site, std::vector<BlockId>* dead) {
  const HeapLock lock(heap_);
  if (!heap_.usable()) return;
  const u32 index = require_scope(id);
  OpenScope& scope = heap_.scopes[index];
  if (scope.children) {
    throw ScopeError("scopes close innermost first, and '" + scope.label->name +
                     "' still has one open inside it");
  }
  while (const Slot slot = heap_.blocks.first(list_of(index))) {
    Block& block = heap_.blocks[slot];
    const bool kept = block.flags & kKept && !failed;
    block.flags &= ~kKept;
    if (kept || block.pins || (block.flags & kFramework && !scope.reclaim)) {
      heap_.blocks.move(slot, heap_.list_for(block.flags, scope.parent));
      continue;
    }
    if (dead) dead->push_back(heap_.blocks.id(slot));
    heap_.blocks.edit_detail(slot).scope = scope.label;
    heap_.end(slot, scope.step ? Fate::kStep : Fate::kScope, site);
  }
  if (scope.parent) --heap_.scopes[scope.parent].children;
  if (scope.reclaim) {
    heap_.reclaiming.erase(std::find(heap_.reclaiming.begin(), heap_.reclaiming.end(), index));
    --heap_.reclaiming_count;
  }
  if (scope.step) finish_step();
  scope = OpenScope{};
  spare_scopes_.push_back(index);
}

void Scopes::reset(SiteId site, std::vector<BlockId>* dead) {
  const HeapLock lock(heap_);
  if (!heap_.usable()) return;
  for (Slot slot = heap_.blocks.first(kLoose), next; slot; slot = next) {
    const Block& block = heap_.blocks[slot];
    next = block.next;
    if (block.pins || heap_.pool.held(block.lane)) continue;
    if (dead) dead->push_back(heap_.blocks.id(slot));
    heap_.end(slot, Fate::kReset, site);
  }
  finish_step();
}

void Scopes::mark_step_boundary() {
  const HeapLock lock(heap_);
  while (const Slot slot = heap_.blocks.first(kLoose)) {
    heap_.blocks.unlink(slot);
    heap_.blocks[slot].flags |= kPersistent;
  }
  forget_newborn();
}

void Scopes::advance_step() {
  const HeapLock lock(heap_);
  if (heap_.usable()) finish_step();
}

// What a framework allocated before a step began is not that step's survivor.
void Scopes::forget_newborn() {
  while (const Slot slot = heap_.blocks.first(kNewborn)) heap_.blocks.unlink(slot);
}

void Scopes::finish_step() {
  Counters& counters = *heap_.counters;
  while (const Slot slot = heap_.blocks.first(kNewborn)) {
    heap_.blocks.unlink(slot);
    heap_.blocks[slot].flags |= kSurvivor;
    ++counters.survivors;
    counters.survivor_bytes += align_up(heap_.blocks[slot].size);
  }
  heap_.recycler.collect(false);
  ++counters.step;
  heap_.refresh_counters();
  if (heap_.sanitizer) heap_.sites.end_step(counters.step);
  heap_.trace(TraceEvent::kStep, 0, {0, 0}, 0);
}

}  // namespace arena
