// Blocks and segments that another allocator has placed, as PyTorch's does under `run --watch`.
//
// They count in the heap's figures, call sites and trace like its own. They have no node, and so no
// guards and no quarantine. Nothing here waits, so a caller may hold its allocator's lock.
#pragma once

#include "heap/state.h"

namespace arena {

class Foreign {
 public:
  explicit Foreign(HeapState& heap) : heap_(heap) {}

  void mapped(Span span);
  void unmapped(Span span);
  u64 bytes();  // that are mapped

  void born(Span span, Stream stream, SiteId site);
  // With `reachable`, the program may still use the address, as a CUDA graph's outputs do.
  void died(u64 address, bool reachable);

  // Poisons a new block, unless its stream is capturing. False if the stream is not known yet.
  bool poison_new(Span span, Stream stream);
  // Poisons a freed block, unless another stream may still be reading it.
  void poison_freed(Span span, Stream stream);

 private:
  void end(u64 address, bool reachable);
  void poison(Span span, Stream stream, bool safe);

  HeapState& heap_;
  std::map<u64, u64> segments_;  // from begin to end
};

}  // namespace arena
