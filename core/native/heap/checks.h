// Debug mode's checks. Outside debug mode they do nothing.
#pragma once

#include "heap/state.h"

namespace arena {

class Checks {
 public:
  explicit Checks(HeapState& heap) : heap_(heap) {}

  // Queues a check of every guard and of all free memory, and scans live blocks for tags.
  void verify_all(SiteId site);
  // How many checks have been queued, and the streams that must finish before their harvest.
  std::pair<u64, std::vector<Stream>> queued();
  std::vector<Corruption> harvest(u64 through);
  std::vector<Leak> leaks();

  // Reads that tags have shown since the last call. Each origin is returned once.
  std::vector<BadRead> bad_reads();
  // As the methods of Tags.
  bool is_tag(u64 bits);
  void report_tag(u64 bits);

  void enable_traps();  // for the blocks that are allocated from now on
  std::optional<BlockInfo> trap_at(u64 address);
  void lift_trap(u64 address);
  u64 missed_traps();

 private:
  void scan_live_blocks();

  HeapState& heap_;
};

}  // namespace arena
