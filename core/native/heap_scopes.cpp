// Heap: scopes and steps.
//
// Every block that a scope or a reset could take is in one list: its scope's, or kLoose. So
// reclaiming costs what it reclaims, however many persistent blocks there are. Framework blocks
// are in a scope's list only if it opted in; otherwise kNewborn holds them until the step ends.
#include <algorithm>

#include "heap.h"

namespace arena {

u32 Heap::find_scope(ScopeId id) const {
  if (id == kAnyScope) return reclaiming_.empty() ? kNone : reclaiming_.back();
  const u32 index = static_cast<u32>(id);
  const bool open = index < scopes_.size() && scopes_[index].serial == id >> 32 && id >> 32;
  return open ? index : kNone;
}

u32 Heap::require_scope(ScopeId id) const {
  const u32 index = id == kAnyScope ? kNone : find_scope(id);
  if (!index) throw ScopeError("the scope is not open in this arena");
  return index;
}

ListId Heap::list_for(u16 flags, u32 scope) const {
  if (flags & kPersistent) return kNoList;
  if (!(flags & kFramework)) return scope ? list_of(scope) : kLoose;
  while (scope && !scopes_[scope].reclaim) scope = scopes_[scope].parent;
  return scope ? list_of(scope) : kNewborn;
}

ScopeId Heap::enter_scope(ScopeId parent_id, std::string name, bool step, bool reclaim) {
  const Lock lock(*this);
  const u32 parent = parent_id ? require_scope(parent_id) : kNone;
  if (spare_scopes_.empty()) {
    spare_scopes_.push_back(static_cast<u32>(scopes_.size()));
    scopes_.emplace_back();
  }
  const u32 index = spare_scopes_.back();
  spare_scopes_.pop_back();
  if (!++scope_serial_) ++scope_serial_;
  const u32 depth = parent ? scopes_[parent].label->depth + 1 : 0;
  scopes_[index] = {scope_serial_, parent, 0, step, reclaim,
                    std::make_shared<ScopeLabel>(ScopeLabel{std::move(name), depth})};
  blocks_.open_list(list_of(index));
  if (parent) ++scopes_[parent].children;
  if (reclaim) {
    reclaiming_.push_back(index);
    ++reclaiming_count_;
  }
  if (step) forget_newborn();
  return u64{scope_serial_} << 32 | index;
}

void Heap::keep(ScopeId scope_id, BlockId id) {
  const Lock lock(*this);
  const u32 scope = require_scope(scope_id);
  const Slot slot = require_live(id);
  if (blocks_[slot].list < kFirstScopeList) return;
  // A block of a scope further in is lifted out of it now; any other is not this scope's to take.
  u32 owner = blocks_[slot].list - kFirstScopeList;
  while (owner && owner != scope) owner = scopes_[owner].parent;
  if (!owner) return;
  blocks_.move(slot, list_of(scope));
  blocks_[slot].flags |= kKept;
}

void Heap::exit_scope(ScopeId id, bool failed, SiteId site, std::vector<BlockId>* dead) {
  const Lock lock(*this);
  if (!usable()) return;
  const u32 index = require_scope(id);
  Scope& scope = scopes_[index];
  if (scope.children) {
    throw ScopeError("scopes close innermost first, and '" + scope.label->name +
                     "' still has one open inside it");
  }
  while (const Slot slot = blocks_.first(list_of(index))) {
    Block& block = blocks_[slot];
    const bool kept = block.flags & kKept && !failed;
    block.flags &= ~kKept;
    if (kept || block.pins || (block.flags & kFramework && !scope.reclaim)) {
      blocks_.move(slot, list_for(block.flags, scope.parent));
      continue;
    }
    if (dead) dead->push_back(blocks_.id(slot));
    blocks_.edit_detail(slot).scope = scope.label;
    end(slot, scope.step ? Fate::kStep : Fate::kScope, site);
  }
  if (scope.parent) --scopes_[scope.parent].children;
  if (scope.reclaim) {
    reclaiming_.erase(std::find(reclaiming_.begin(), reclaiming_.end(), index));
    --reclaiming_count_;
  }
  if (scope.step) finish_step();
  scope = Scope{};
  spare_scopes_.push_back(index);
}

void Heap::reset(SiteId site, std::vector<BlockId>* dead) {
  const Lock lock(*this);
  if (!usable()) return;
  for (Slot slot = blocks_.first(kLoose), next; slot; slot = next) {
    const Block& block = blocks_[slot];
    next = blocks_.next(slot);
    if (block.pins || pool_.held(block.lane)) continue;
    if (dead) dead->push_back(blocks_.id(slot));
    end(slot, Fate::kReset, site);
  }
  finish_step();
}

void Heap::mark_step_boundary() {
  const Lock lock(*this);
  while (const Slot slot = blocks_.first(kLoose)) {
    blocks_.unlink(slot);
    blocks_[slot].flags |= kPersistent;
  }
  forget_newborn();
}

void Heap::advance_step() {
  const Lock lock(*this);
  if (usable()) finish_step();
}

// What a framework allocated before a step began is not that step's survivor.
void Heap::forget_newborn() {
  while (const Slot slot = blocks_.first(kNewborn)) blocks_.unlink(slot);
}

void Heap::finish_step() {
  Counters& counters = *counters_;
  while (const Slot slot = blocks_.first(kNewborn)) {
    blocks_.unlink(slot);
    blocks_[slot].flags |= kSurvivor;
    ++counters.survivors;
    counters.survivor_bytes += align_up(blocks_[slot].size);
  }
  recycler_.collect(false);
  ++counters.step;
  refresh_counters();
  if (sanitizer_) sanitizer_->end_step(counters.step);
  trace(TraceEvent::kStep, 0, {0, 0}, 0);
}

}  // namespace arena
