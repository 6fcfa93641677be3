#include "heap/tags.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

namespace arena {
namespace {

// Tags stay clear of round numbers and of INT32_MAX, which programs use as sentinels. Their low
// three bits are zero, because a conversion between the two widths moves the bits by three.
constexpr u32 kFirstTag = 0x11A48, kTagStep = 8, kMaxOrigins = 40'000;

constexpr u32 kSign = 1u << 31, kTagBits = 0x7FFFF;
constexpr u32 kQuiet32 = 1 << 22, kQuiet64 = 1 << 19;  // the second is in a float64's high word
constexpr u32 kNan32 = 0x7F800000 | kQuiet32, kExponent64 = 0x7FF00000;

constexpr u64 twice(u32 word) { return word * 0x100000001ull; }

// The tag in a float64, or in a pair of float32, or 0. Raw data matches 64 bits too rarely to
// matter.
u32 tag_in(u64 bits) {
  const u32 high = bits >> 32 & ~kSign, low = static_cast<u32>(bits) & ~kSign;
  const bool is_nan64 = (high & kExponent64) == kExponent64;
  u32 word = 0;
  if ((high | kQuiet64) == (low | kQuiet64)) {
    word = is_nan64 ? high | kQuiet64 : high;
  } else if (is_nan64 && !(bits << 35)) {  // widened from float32
    word = kNan32 | (bits >> 29 & (kQuiet32 - 1));
  }
  if ((word & ~kTagBits) == kTaggablePoison) return word & kTagBits;
  const bool narrowed = (word & kNan32) == kNan32 && (word & 7) == kTaggablePoison >> 29;
  return narrowed ? word >> 3 & kTagBits : 0;
}

// kMaxOrigins or more if the bits are no tag.
u32 number_in(u64 bits) {
  const u32 offset = tag_in(bits) - kFirstTag;
  return offset % kTagStep ? kMaxOrigins : offset / kTagStep;
}

// Arrays are copied between arenas and between processes, so each uses different numbers as far as
// they last. Only freed memory has odd ones, so that a stray tag of another kind is never a
// finding.
u32 next_number(bool freed) {
  static std::atomic<u64> counts[2];
  return (counts[freed]++ + getpid() * u64{7919}) % (kMaxOrigins / 2) * 2 + freed;
}

template <class Value>
Value load(u64 address) {
  Value value;
  std::memcpy(&value, reinterpret_cast<const void*>(address), sizeof value);
  return value;
}

// It has no early exit, so that it vectorises.
bool may_hold_nan(Span span) {
  u32 found = 0;
  for (u64 at = span.begin; at < span.end; at += 4) found |= (load<u32>(at) & kNan32) == kNan32;
  return found;
}

}  // namespace

u32 Tags::issue(Taint taint, const BlockInfo& block, bool scalar) {
  const u64 sites = u64{block.born_site} << 32 | block.died_site;
  const u64 magnitude = __builtin_clzll(block.size | 1);  // tells a result from the line's masks
  const u64 key = (sites << 6 | magnitude) << 3 | static_cast<u64>(taint) << 1 | scalar;
  auto entry = numbers_.find(key);
  if (entry == numbers_.end()) {
    const bool freed = taint == Taint::kFreed;
    if (counts_[freed] == kMaxOrigins / 2) return kTaggablePoison;
    ++counts_[freed];
    u32 number = next_number(freed);
    while (origins_.count(number)) number = next_number(freed);
    origins_.emplace(number, Origin{{taint, block, 0}, scalar, births_});
    entry = numbers_.emplace(key, number).first;
  }
  return kTaggablePoison | (kFirstTag + entry->second * kTagStep);
}

u32 Tags::signalling(u32 word, u8 float_bytes) {
  return word & ~(float_bytes == 4 ? kQuiet32 : kQuiet64);
}

Tags::Origin* Tags::origin_of(u64 bits) {
  const u32 number = number_in(bits);
  const auto entry = number < kMaxOrigins ? origins_.find(number) : origins_.end();
  return entry == origins_.end() ? nullptr : &entry->second;
}

void Tags::scan(const Result& result) {
  constexpr u64 kChunk = 256;
  const bool singles = result.contents.float_bytes == 4;
  const u64 width = singles ? 4 : 8;
  const u64 end = result.span.end - result.span.size() % width, own = twice(result.own_word);
  u64 previous = own;
  for (u64 chunk = result.span.begin; chunk < end; chunk += kChunk) {
    const u64 stop = std::min(chunk + kChunk, end);
    if (!may_hold_nan({chunk, stop})) continue;
    for (u64 at = chunk; at < stop; at += width) {
      const u64 bits = singles ? twice(load<u32>(at)) : load<u64>(at);
      if (std::exchange(previous, bits) == bits || bits == own) continue;
      Origin* origin = origin_of(bits);
      if (!origin) continue;
      // One float32 can match by chance, and a freed block's tag is a finding by itself.
      const bool alone =
          singles && !result.contents.scalar && (at + 8 > end || load<u64>(at) != bits);
      if (!alone || origin->read.taint != Taint::kFreed) found_in(result, *origin);
    }
  }
}

void Tags::found_in(const Result& result, Origin& origin) {
  // A block that is older than the tag was written in place, by a line that is not known.
  if (result.birth > origin.issued && result.birth < origin.first_result) {
    origin.first_result = result.birth;
    origin.read.site = result.site;
  }
  const bool reduced = result.contents.scalar && !origin.scalar;
  if (reduced || origin.read.taint == Taint::kFreed) make_due(origin);
}

void Tags::make_due(Origin& origin) {
  if (!std::exchange(origin.reported, true)) due_.push_back(&origin);
}

void Tags::report(u64 bits) {
  if (Origin* origin = origin_of(bits)) make_due(*origin);
}

void Tags::strip(Span span) {
  constexpr u32 kNarrowed = kNan32 | kTaggablePoison >> 29, kWidened = 0x7FFF0000;
  for (u64 at = span.begin; at < span.end; at += 4) {
    u32& word = *reinterpret_cast<u32*>(at);
    if (number_in(twice(word)) < kMaxOrigins) {
      word = (word & kSign) | (word & 7 ? kNarrowed : kTaggablePoison);
    } else if (number_in(u64{word} << 32) < kMaxOrigins) {
      word = (word & kSign) | kWidened;
    }
  }
}

std::vector<BadRead> Tags::take_bad_reads() {
  std::vector<BadRead> reads;
  for (const Origin* origin : std::exchange(due_, {})) reads.push_back(origin->read);
  return reads;
}

}  // namespace arena
