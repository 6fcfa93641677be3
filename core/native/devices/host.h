// The host as a device: the CPU fills and checks, and a stream is a pair of counters.
//
// A large fill leaves out the pages that are not resident, so that poison does not make the kernel
// supply memory that the program never touched. They are filled when a block is placed on them.
#pragma once

#include <atomic>
#include <map>
#include <vector>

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

// From this size on, a span may have pages that are worth leaving untouched.
constexpr u64 kSparseBytes = 32 << 20;
constexpr u64 kHugePage = 2 << 20;

// A span without those of its huge pages of which nothing is resident.
std::vector<Span> resident_parts(Span span);

class HostDevice final : public Device {
 public:
  explicit HostDevice(u32 word) : Device(false, word) {}

  void fill(Span span, u32 pattern, Stream) override;
  void check(Span span, u32 pattern, Stream, u64* result) override;
  void finish_fills(Span span) override;
  Fence mark(Stream stream) override;
  bool passed(Fence fence) override;

 private:
  struct Fill {
    Span span;
    u32 pattern;
  };

  std::vector<Fill> take_postponed(Span span);

  std::map<u64, Fill> postponed_;  // by span.end; disjoint
};

}  // namespace arena
