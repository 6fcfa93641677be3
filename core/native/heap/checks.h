// Debug mode's checks. Outside debug mode they do nothing.
#pragma once

#include "heap/state.h"

namespace arena {

class Checks {
 public:
  explicit Checks(HeapState& heap) : heap_(heap) {}

  // Queues a check of every guard and of all free memory.
  void verify_all(SiteId site);
  // How many checks have been queued, and the streams that must finish before their harvest.
  std::pair<u64, std::vector<Stream>> queued();
  std::vector<Corruption> harvest(u64 through);
  std::vector<Leak> leaks();

 private:
  HeapState& heap_;
};

}  // namespace arena
