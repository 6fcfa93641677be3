// Takes a dead block's memory back to the pool:
//
//   wait for its streams -> verify its guards -> poison -> quarantine -> free
//
// With poison off and one stream, all of that is skipped. A block that cannot be recycled at once,
// because a stream is busy or a capture is in progress, waits here until collect.
//
// A framework's program may still be reading a freed block on another stream, and no stream may be
// made to wait for another. So while other streams are busy such a block is postponed: it is
// poisoned once they are idle, once its own stream needs it, or after a drain.
#pragma once

#include <map>
#include <vector>

#include "devices/host.h"
#include "heap/block_table.h"
#include "heap/pool.h"
#include "heap/sanitizer.h"

namespace arena {

class Recycler {
 public:
  // `sanitizer` is null unless in debug mode.
  Recycler(Device& device, BlockTable& blocks, Pool& pool, CounterPage& counters,
           Sanitizer* sanitizer, bool poison, u64 quarantine_bytes)
      : device_(device),
        blocks_(blocks),
        pool_(pool),
        counters_(counters),
        sanitizer_(sanitizer),
        poison_(poison),
        quarantine_bytes_(quarantine_bytes) {}

  void retire(Slot slot);
  // Frees the start of a block that was reclaimed before its framework freed it.
  void retire_remnant(Slot slot);
  // Retries the waiting blocks. With `force`, a block's CUDA stream is made to wait for its other
  // streams, unless the block is a framework's or its stream may have been destroyed.
  void collect(bool force);
  // For an allocation that found no room: recycles its stream's postponed blocks, if over the
  // limit.
  void relieve(Stream stream);
  bool withholds() const;  // whether a drain would release a block
  // Whether there is a block that only a drain can release.
  bool awaits_drain() const { return postponed_.count(kEveryStream); }
  // The two halves of a drain, before and after the wait for the device.
  std::vector<Slot> begin_drain();
  void finish_drain(const std::vector<Slot>& slots);
  // The streams that waiting blocks wait for.
  std::vector<Stream> awaited() const;

  void shrink_quarantine(u64 limit);
  void last_view_gone(Slot slot);
  void check_quarantine(SiteId site);

 private:
  // An arena grows by about this much for a stream before it poisons a block that may still be
  // read. That spares a program that allocates first and only then waits for the reader.
  static constexpr u64 kMaxPostponedBytes = 64 << 20;

  struct Postponed {
    std::vector<Slot> slots;
    u64 bytes = 0;
  };

  struct Waiting {
    Slot slot;
    bool fenced = false;
    bool counted = false;  // as a skipped fill
    std::vector<Fence> fences;
  };

  void give_back(Slot slot) {
    Block& block = blocks_[slot];
    pool_.give_back(block.node, block.lane);
    block.node = kNone;
  }

  bool drainable(Slot slot) const {
    return blocks_[slot].flags & kStreamOwned && !pool_.held(blocks_[slot].lane);
  }
  bool advance(Waiting& waiting, bool force);
  CaptureId frozen(const Waiting& waiting);
  bool streams_done(Waiting& waiting, bool force);
  void postpone(Slot slot, Stream stream);
  void resume(Stream stream);
  void recycle(Slot slot);
  void quarantine(Slot slot);
  void release(Slot slot);  // gives back a block that the sanitizer has buried

  Device& device_;
  BlockTable& blocks_;
  Pool& pool_;
  CounterPage& counters_;
  Sanitizer* const sanitizer_;
  const bool poison_;
  const u64 quarantine_bytes_;
  std::vector<Waiting> waiting_;
  std::map<Stream, Postponed> postponed_;
};

}  // namespace arena
