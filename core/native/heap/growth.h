// What a heap can tell about the call sites that grow. Outside debug mode it has nothing to tell.
#pragma once

#include "heap/state.h"

namespace arena {

struct KeptBlock {
  u64 address, size;
  bool framework;
};

class Growth {
 public:
  explicit Growth(HeapState& heap) : heap_(heap) {}

  // The number of allocations so far, and of steps.
  std::pair<u64, u64> now();
  void set_alarm(u64 clock);  // from that allocation on, each one asks for attention
  std::vector<Climb> take_news();
  std::vector<Climb> climbs();
  std::vector<SiteTotal> totals();

  // An even sample of a site's live blocks that were allocated from `since` on. It leaves out the
  // oldest, which may be state that was made once, and the newest, which may still be in use.
  // They are watched for uses until the climb ends.
  std::vector<KeptBlock> sample(SiteId site, u64 since);
  // The site of the framework's block that starts at each address, or 0.
  std::vector<SiteId> sites_at(const std::vector<u64>& addresses);

 private:
  HeapState& heap_;
};

}  // namespace arena
