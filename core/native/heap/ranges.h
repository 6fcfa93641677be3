// Adds memory to a heap, moves it between streams, and withdraws it.
#pragma once

#include "heap/state.h"

namespace arena {

class Ranges {
 public:
  explicit Ranges(HeapState& heap) : heap_(heap) {}

  // Recycles and merges what it can, and returns where a block of `size` would go, if there is
  // room.
  std::optional<Span> prepare(u64 size, Stream stream, Space space);
  // Where that block would go if the gaps were refilled.
  std::optional<Span> aim(u64 size, Stream stream, Space space);
  u64 footprint(u64 size) const { return heap_.footprint(size); }
  u64 free_below(u64 end, Stream stream, Space space);
  void add(Span span, Stream stream, Space space, bool merge);
  // Takes out those of `spans` that are idle, up to `enough` bytes, once no stream uses them.
  std::vector<Span> withdraw(const std::vector<Span>& spans, Space space, u64 enough);
  // Gives the system the pages under free private memory, if live bytes have stayed well below an
  // earlier peak since the last call. The arena keeps its segments, and so its budget.
  void release_idle_pages();
  // Withdrawn spans are gaps, which pool.h explains. None is shown during a capture.
  void hide_gaps();
  bool show_gaps(const std::vector<Span>& spans, Space space);
  // A framework's allocation on a CUDA stream fails until this call has named the stream. It is
  // `lasting` if it cannot be destroyed. False if it was known already.
  bool add_framework_stream(Stream stream, bool lasting);
  // Waits for the device, and lets any stream have what frameworks had freed. Does nothing during
  // a capture, and no capture may begin meanwhile.
  void drain();
  bool drain_helps(Stream stream);  // whether that would give this stream more memory
  bool drain_due();                 // whether to do it before the arena grows
  void empty_quarantine();
  std::vector<Stream> awaited_streams();  // that dead blocks are waiting for

  // The steps of a pause, in order. The caller unmaps the segments after `contents`, maps new ones
  // before `restore_poison`, and copies the contents back before `resume`.
  void pause();
  std::vector<Span> contents();  // live blocks, and all of each graph's memory
  void restore_poison(const std::vector<Span>& segments);
  void resume();
  bool paused();

 private:
  HeapState& heap_;
};

}  // namespace arena
