#include "devices/host.h"

#include <algorithm>
#include <cstring>
#include <cwchar>
#include <vector>

namespace arena {
namespace {

// Only touched with the GIL held.
std::vector<Stream>& spare_streams() {
  static auto* spare = new std::vector<Stream>;
  return *spare;
}

u8 byte_at(u64 address, u32 word) { return static_cast<u8>(word >> address % 4 * 8); }

// Whether the 8-byte-aligned span holds only `word`. No early exit, so that it vectorises.
bool holds_only(Span span, u32 word) {
  const u64 pair = word * 0x100000001ull;
  u64 difference = 0;
  for (u64 at = span.begin; at < span.end; at += 8) {
    u64 seen;
    std::memcpy(&seen, reinterpret_cast<const void*>(at), 8);
    difference |= seen ^ pair;
  }
  return !difference;
}

}  // namespace

Stream HostStream::acquire() {
  auto& spare = spare_streams();
  if (spare.empty()) return reinterpret_cast<Stream>(new HostStream);
  const Stream stream = spare.back();
  spare.pop_back();
  return stream;
}

void HostStream::recycle(Stream stream) { spare_streams().push_back(stream); }

void fill_words(Span span, u32 word) {
#if defined(__x86_64__)
  constexpr u64 kStringBytes = 4096;  // where `rep stos` repays its start-up cost
  if (span.size() >= kStringBytes) {
    u64 count = span.size() / 4;
    asm volatile("rep stosl" : "+D"(span.begin), "+c"(count) : "a"(word) : "memory");
    return;
  }
#endif
  static_assert(sizeof(wchar_t) == 4);
  std::wmemset(reinterpret_cast<wchar_t*>(span.begin), static_cast<wchar_t>(word), span.size() / 4);
}

void HostDevice::fill(Span span, u32 pattern, Stream) {
  for (; span.begin % 4; ++span.begin)
    *reinterpret_cast<u8*>(span.begin) = byte_at(span.begin, pattern);
  fill_words(span, pattern);
}

void HostDevice::check(Span span, u32 pattern, Stream, u64* result) {
  const auto restore = [&](Span part) {
    for (u64 at = part.begin; at < part.end; ++at) {
      u8& cell = *reinterpret_cast<u8*>(at);
      const u8 expected = byte_at(at, pattern);
      if (cell == expected) continue;
      cell = expected;
      *result = std::min(*result, at);
    }
  };
  constexpr u64 kChunk = 4096;
  const u64 aligned = std::min(align_up(span.begin, 8), span.end);
  restore({span.begin, aligned});
  for (u64 at = aligned; at < span.end; at += kChunk) {
    const Span chunk{at, std::min(at + kChunk, span.end)};
    if (!holds_only(chunk, pattern)) restore(chunk);
  }
}

Fence HostDevice::mark(Stream stream) {
  return {stream, stream ? HostStream::of(stream).submitted.load() : 0};
}

bool HostDevice::passed(Fence fence) {
  return !fence.stream || HostStream::of(fence.stream).completed.load() >= fence.token;
}

}  // namespace arena
