// The host as a device: the CPU fills and checks, and a stream is a pair of counters.
#pragma once

#include <atomic>

#include "devices/device.h"

namespace arena {

// How far a worker thread has come. Blocks may name a stream after it has closed, so these are
// recycled but never freed; the counters only rise, which makes a recycled one harmless.
struct HostStream {
  std::atomic<u64> submitted{0}, completed{0};

  static Stream acquire();
  static void recycle(Stream stream);
  static HostStream& of(Stream stream) { return *reinterpret_cast<HostStream*>(stream); }
  static bool idle(Stream stream) {
    return !stream || of(stream).completed.load() == of(stream).submitted.load();
  }
};

// Writes `word` over a span that begins and ends on multiples of 4.
void fill_words(Span span, u32 word);

class HostDevice final : public Device {
 public:
  explicit HostDevice(u32 word) : Device(false, word) {}

  void fill(Span span, u32 pattern, Stream) override;
  void check(Span span, u32 pattern, Stream, u64* result) override;
  Fence mark(Stream stream) override;
  bool passed(Fence fence) override;
};

}  // namespace arena
