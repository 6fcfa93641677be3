// A heap's counters, trace events and lists of blocks.
#pragma once

#include "heap/state.h"

namespace arena {

class Reports {
 public:
  explicit Reports(HeapState& heap) : heap_(heap) {}

  std::vector<BlockInfo> blocks_at(u64 address);
  BlockId framework_block(u64 start);  // the live one that begins there, or 0; takes no search
  bool dead_at(u64 address);  // in debug mode: a block died there, and none has been placed since
  // Up to `most` live blocks, in the table's order, from the one that follows `after`.
  std::vector<BlockInfo> live_blocks(BlockId after = 0, size_t most = SIZE_MAX);
  std::vector<BlockInfo> stale_blocks();  // dead, yet still held by a raw view or a framework
  Counters counters();
  void reset_peaks();
  void show_counters(Counters* page);  // keeps them in that page from now on
  void record(bool on);
  std::vector<TraceEvent> take_events();

 private:
  HeapState& heap_;
};

}  // namespace arena
