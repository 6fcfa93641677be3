#include "devices/host.h"

#include <sys/mman.h>
#include <unistd.h>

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

void write(Span span, u32 pattern) {
  for (; span.begin % 4; ++span.begin) {
    *reinterpret_cast<u8*>(span.begin) = byte_at(span.begin, pattern);
  }
  fill_words(span, pattern);
}

void restore(Span span, u32 pattern, u64* first_changed) {
  const auto restore_bytes = [&](Span part) {
    for (u64 at = part.begin; at < part.end; ++at) {
      u8& cell = *reinterpret_cast<u8*>(at);
      const u8 expected = byte_at(at, pattern);
      if (cell == expected) continue;
      cell = expected;
      *first_changed = std::min(*first_changed, at);
    }
  };
  constexpr u64 kChunk = 4096;
  const u64 aligned = std::min(align_up(span.begin, 8), span.end);
  restore_bytes({span.begin, aligned});
  for (u64 at = aligned; at < span.end; at += kChunk) {
    const Span chunk{at, std::min(at + kChunk, span.end)};
    if (!holds_only(chunk, pattern)) restore_bytes(chunk);
  }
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

std::vector<Span> resident_parts(Span span) {
  std::vector<unsigned char> pages(kHugePage / sysconf(_SC_PAGESIZE));
  const auto is_resident = [&](u64 at) {
    return mincore(reinterpret_cast<void*>(at), kHugePage, pages.data()) ||
           std::any_of(pages.begin(), pages.end(), [](unsigned char page) { return page & 1; });
  };
  std::vector<Span> parts;
  u64 begin = span.begin;
  for (u64 at = align_up(begin, kHugePage); at + kHugePage <= span.end; at += kHugePage) {
    if (is_resident(at)) continue;
    if (begin < at) parts.push_back({begin, at});
    begin = at + kHugePage;
  }
  if (begin < span.end) parts.push_back({begin, span.end});
  return parts;
}

std::vector<HostDevice::Fill> HostDevice::take_postponed(Span span) {
  std::vector<Fill> taken;
  auto entry = postponed_.upper_bound(span.begin);
  while (entry != postponed_.end() && entry->second.span.begin < span.end) {
    const auto [whole, pattern] = entry->second;
    taken.push_back({{std::max(whole.begin, span.begin), std::min(whole.end, span.end)}, pattern});
    entry = postponed_.erase(entry);
    if (whole.begin < span.begin) postponed_[span.begin] = {{whole.begin, span.begin}, pattern};
    if (span.end < whole.end) postponed_[whole.end] = {{span.end, whole.end}, pattern};
  }
  return taken;
}

void HostDevice::fill(Span span, u32 pattern, Stream) {
  if (!postponed_.empty()) take_postponed(span);
  if (span.size() < kSparseBytes) return write(span, pattern);
  u64 done = span.begin;
  for (const Span part : resident_parts(span)) {
    if (done < part.begin) postponed_[part.begin] = {{done, part.begin}, pattern};
    write(part, pattern);
    done = part.end;
  }
  if (done < span.end) postponed_[span.end] = {{done, span.end}, pattern};
}

void HostDevice::finish_fills(Span span) {
  if (postponed_.empty()) return;
  for (const Fill& each : take_postponed(span)) write(each.span, each.pattern);
}

void HostDevice::check(Span span, u32 pattern, Stream, u64* result) {
  auto entry = postponed_.upper_bound(span.begin);
  for (; entry != postponed_.end() && entry->second.span.begin < span.end; ++entry) {
    const Span skipped = entry->second.span;
    if (span.begin < skipped.begin) restore({span.begin, skipped.begin}, pattern, result);
    span.begin = std::min(skipped.end, span.end);
  }
  restore(span, pattern, result);
}

Fence HostDevice::mark(Stream stream) {
  return {stream, stream ? HostStream::of(stream).submitted.load() : 0};
}

bool HostDevice::passed(Fence fence) {
  return !fence.stream || HostStream::of(fence.stream).completed.load() >= fence.token;
}

}  // namespace arena
