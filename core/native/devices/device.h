// What the arena needs from a device. Every call but the awaits runs under the arena's lock, so
// none of them waits for the device.
#pragma once

#include <vector>

#include "types.h"

namespace arena {

// A point in a stream's work.
struct Fence {
  Stream stream;
  u64 token;
};

constexpr u64 kIntact = ~u64{0};

class Device {
 public:
  Device(bool queues_work, u32 word, u64 alignment = kAlignment)
      : queues_work(queues_work), word(word), alignment(alignment) {}
  virtual ~Device() = default;

  // True on CUDA: fills and checks go on a stream, so they follow its earlier work by themselves.
  // On the host they happen at once, so the block's streams must have finished.
  const bool queues_work;
  const u32 word;       // the poison
  const u64 alignment;  // of every block

  // Writes `pattern` over `span`, repeating at each multiple of 4. A span may begin anywhere.
  virtual void fill(Span span, u32 pattern, Stream stream) = 0;
  void fill(Span span, Stream stream) { fill(span, word, stream); }
  // Restores `pattern` over `span`, and lowers `*result` from kIntact to the first address that had
  // changed. If the device queues work, `result` points into results().
  virtual void check(Span span, u32 pattern, Stream stream, u64* result) = 0;
  // Writes whatever part of the fills over `span` the device has put off. A block needs it first.
  virtual void finish_fills(Span) {}
  // Sends what fill and check have batched, the checks first.
  virtual void flush() {}
  virtual u64* results() { return nullptr; }
  virtual u64 result_count() const { return 0; }

  // The driver's number for the capture that `stream` is in, or 0.
  virtual u64 capture_of(Stream) { return 0; }

  // Whether work queued on `stream` now is certain to follow all that `other` has queued.
  virtual bool follows(Stream /*stream*/, Stream /*other*/) { return true; }
  // Names for the default streams of the process's other GPUs, which mark accepts.
  virtual std::vector<Stream> peer_default_streams() { return {}; }

  virtual Fence mark(Stream stream) = 0;
  virtual bool passed(Fence fence) = 0;
  // Makes later work on `waiter` follow the fence. `captured` says that `waiter` is capturing.
  virtual void order(Stream /*waiter*/, Fence, bool /*captured*/) {}
  virtual void release(Fence) {}
  // Blocks until the fence has passed. Called without the arena's lock.
  virtual void await(Fence) {}
  // Blocks until every stream has finished. Called without the arena's lock.
  virtual void await_all() {}

  // The first driver error met where none could be raised, or 0. Reading clears it.
  virtual int take_error() { return 0; }
  virtual void close() {}
};

}  // namespace arena
