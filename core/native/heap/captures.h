// Graph captures. pool.h explains how a capture's memory is kept apart.
#pragma once

#include "heap/state.h"

namespace arena {

class Captures {
 public:
  explicit Captures(HeapState& heap) : heap_(heap) {}

  // Between these two, every allocation belongs to the capture, on whichever stream.
  CaptureId begin();
  void end();
  CaptureId create();
  // Until called with 0, a capture that is detected from `stream` counts as `id`.
  void expect(CaptureId id, Stream stream);
  void release(CaptureId id);
  // For each capture that kept blocks from being poisoned and was not returned before, how many.
  std::vector<u64> take_skipped();

 private:
  HeapState& heap_;
};

}  // namespace arena
