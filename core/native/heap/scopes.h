// Scopes, steps and resets.
//
// Every block that a scope or a reset could reclaim is in one list: its scope's, or kLoose. So
// reclaiming never visits persistent blocks. A framework's block is in a scope's list only if that
// scope has reclaim=True; otherwise kNewborn holds it until the step ends.
#pragma once

#include "heap/state.h"

namespace arena {

class Scopes {
 public:
  Scopes(HeapState& heap, u32 seed) : heap_(heap), scope_serial_(seed) {}

  ScopeId enter(ScopeId parent, std::string name, bool step, bool reclaim);
  void keep(ScopeId scope, BlockId id);
  // These two append the blocks that they reclaim to `dead`, if it is given.
  void exit(ScopeId scope, bool failed, SiteId site, std::vector<BlockId>* dead);
  void reset(SiteId site, std::vector<BlockId>* dead);
  void mark_step_boundary();
  void advance_step();
  // Whether a scope with reclaim=True is open. It takes no lock.
  bool reclaim_frameworks() const { return heap_.reclaiming_count.load(std::memory_order_relaxed); }

 private:
  u32 require_scope(ScopeId id) const;
  void finish_step();
  void forget_newborn();

  HeapState& heap_;
  std::vector<u32> spare_scopes_;
  u32 scope_serial_;
};

}  // namespace arena
