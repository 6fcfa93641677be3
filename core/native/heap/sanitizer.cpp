#include "heap/sanitizer.h"

#include <algorithm>
#include <set>
#include <utility>

#include "devices/host.h"

namespace arena {
namespace {

constexpr size_t kMaxUnreadFindings = 256;
constexpr u64 kMinBackGuard = 64;  // the front guard is one unit of the device's alignment
constexpr u64 kEdgeBytes = 16;

// Negative, and so close to zero in every float type that any addition changes it.
constexpr u32 kGuardWord = 0x83858387;

// How much of a tensor is tagged and scanned. Tensors are large, and only a raw pointer can read a
// freed one, which usually begins at its start.
constexpr u64 kTensorBytes = 64 << 10;

Span overlap(Span one, Span other) {
  return {std::max(one.begin, other.begin), std::min(one.end, other.end)};
}

}  // namespace

u64 Sanitizer::footprint(u64 size) const {
  if (const u64 bytes = traps.footprint(size)) return bytes;
  return device_.alignment + align_up(size + kMinBackGuard, device_.alignment);
}

u64 Sanitizer::address_in(Span whole, u64 size, Contents contents) const {
  if (!traps.fits(size, whole)) return whole.begin + device_.alignment;
  // An array whose elements need more than 8 has a size that is a multiple of what they need.
  return traps.last_page(whole).begin - align_up(size, contents.array ? 8 : 64);
}

// Calls visit(span, word) with what each guard of a live block should hold.
template <class Visit>
void Sanitizer::for_each_guard(const BlockInfo& block, Span whole, Visit visit) {
  const Watch& watch = watch_of(block);
  const u64 end = block.address + block.size;
  const u64 limit = watch.trapped ? traps.last_page(whole).begin : whole.end;
  const u64 edge_end = watch.edge_word ? std::min(align_up(end + kEdgeBytes, 8), limit) : end;
  visit({whole.begin, block.address}, kGuardWord);
  if (end < edge_end) visit({end, edge_end}, watch.edge_word);
  if (edge_end < limit) visit({edge_end, limit}, kGuardWord);
}

void Sanitizer::write_guards(const BlockInfo& block, Span whole, Stream stream) {
  for_each_guard(block, whole, [&](Span span, u32 word) { device_.fill(span, word, stream); });
}

void Sanitizer::check_guards(const BlockInfo& block, Span whole, Stream stream, SiteId site) {
  bool changed = false;  // an edge and the guard behind it give one finding
  for_each_guard(block, whole, [&](Span span, u32 word) {
    const size_t before = findings_.size();
    check(span, word, stream, site, &block, true);
    if (changed) findings_.resize(before);
    changed = span.begin >= block.address && findings_.size() > before;
  });
}

void Sanitizer::admit(const BlockInfo& block, Span whole, Stream stream, Contents contents,
                      bool is_private) {
  const bool tagged = is_private && !device_.queues_work && device_.word == kTaggablePoison;
  if (device_.queues_work) {
    queue(whole, device_.word, {false, stream, block.born_site, overlapping(whole)});
  } else {
    check_free(whole, stream, block.born_site);
  }
  // A new tensor keeps plain poison, since PyTorch's operators are checked one by one.
  if (!(tagged && contents.array)) remove_tags(whole);
  admit_unguarded(block, whole);

  Watch& watch = watch_of(block) = {contents, tagged};
  watch.birth = tags.next_birth();
  if (tagged && contents.array && !contents.zeroed) {
    watch.word = tags.issue(Taint::kUnwritten, block, contents.scalar);
    device_.fill({block.address, align_up(block.address + block.size, 4)}, watch.word, stream);
  }
  if (tagged && contents.float_bytes) {
    const u32 word = tags.issue(Taint::kPastEnd, block, false);
    watch.edge_word = Tags::signalling(word, contents.float_bytes);
  }
  watch.trapped = traps.fits(block.size, whole) && traps.protect_end(block, whole);
  if (!watch.trapped) traps.count_miss();
  write_guards(block, whole, stream);
}

void Sanitizer::admit_unguarded(const BlockInfo& block, Span whole) {
  if (!(block.flags & kGuarded)) remove_tags(whole);
  cut_history(whole);
  const Slot slot = static_cast<Slot>(block.id);
  if (slot >= watches_.size()) watches_.resize(slot + 1);
  watches_[slot] = {};
}

Span Sanitizer::bury(const BlockInfo& block, Span whole, Stream stream) {
  if (block.flags & kGuarded) check_live(block, whole, stream, block.died_site);
  Watch& watch = watch_of(block);
  if (watch.trapped) traps.remove(whole);
  if (!watch.tagged) return whole;
  watch.word = tags.issue(Taint::kFreed, block, false);
  watch.tags_end = whole.end;
  if (!watch.contents.array) watch.tags_end = std::min(whole.end, block.address + kTensorBytes);
  device_.fill({whole.begin, watch.tags_end}, watch.word, stream);
  return {watch.tags_end, whole.end};
}

void Sanitizer::quarantine(const BlockInfo& block, Span whole) {
  Watch& watch = watch_of(block);
  watch.trapped = watch.trapped && traps.protect_all(block, whole);
}

void Sanitizer::remember(const BlockInfo& block, Span part) {
  const Watch& watch = watch_of(block);
  if (watch.trapped) traps.remove(part);
  history_.insert_or_assign(part.end, Piece{part, block, watch.word, watch.tags_end});
}

void Sanitizer::scan(const BlockInfo& block) {
  const Watch& watch = watch_of(block);
  if (!watch.tagged) return;
  const u64 bytes = watch.contents.array ? block.size : std::min(block.size, kTensorBytes);
  const Span span{block.address, block.address + bytes};
  const auto scan_part = [&](Span part) {
    tags.scan({part, watch.contents, watch.word, watch.birth, block.born_site});
  };
  if (bytes < kSparseBytes) return scan_part(span);
  for (const Span part : resident_parts(span)) scan_part(part);
}

void Sanitizer::check_live(const BlockInfo& block, Span whole, Stream stream, SiteId site) {
  check_guards(block, whole, stream, site);
  scan(block);
}

void Sanitizer::check_quarantined(const BlockInfo& block, Span whole, Stream stream, SiteId site) {
  const Watch& watch = watch_of(block);
  if (!watch.trapped) check_piece({whole, block, watch.word, watch.tags_end}, whole, stream, site);
}

void Sanitizer::check_free(Span span, Stream stream, SiteId site) {
  // One span gives one finding, so each former block's part is checked by itself.
  u64 done = span.begin;
  auto entry = history_.upper_bound(span.begin);
  for (; entry != history_.end() && entry->second.span.begin < span.end; ++entry) {
    const Span part = overlap(entry->second.span, span);
    check({done, part.begin}, device_.word, stream, site, nullptr, false);
    check_piece(entry->second, part, stream, site);
    done = part.end;
  }
  check({done, span.end}, device_.word, stream, site, nullptr, false);
}

void Sanitizer::check_piece(const Piece& piece, Span part, Stream stream, SiteId site) {
  u64 middle = std::clamp(piece.tags_end, part.begin, part.end);
  // The pool writes plain poison over free memory, as when a capture is released.
  if (middle > part.begin && *reinterpret_cast<const u32*>(part.begin) == device_.word) {
    middle = part.begin;
  }
  check({part.begin, middle}, piece.word, stream, site, &piece.block, false);
  check({middle, part.end}, device_.word, stream, site, &piece.block, false);
}

void Sanitizer::check(Span span, u32 word, Stream stream, SiteId site, const BlockInfo* block,
                      bool overrun) {
  if (!span.size()) return;
  if (device_.queues_work) {
    Check check{overrun, stream, site, {}};
    if (block) check.suspects.push_back({span, *block});
    return queue(span, word, std::move(check));
  }
  u64 address = kIntact;
  device_.check(span, word, stream, &address);
  if (address != kIntact) found({overrun, address, block ? *block : BlockInfo{}, site});
}

void Sanitizer::queue(Span span, u32 word, Check check) {
  if (checks_.size() >= device_.result_count()) {
    ++counters_->skipped_checks;
    return;
  }
  u64* result = device_.results() + queued() % device_.result_count();
  *result = kIntact;
  device_.check(span, word, check.stream, result);
  checks_.push_back(std::move(check));
}

void Sanitizer::found(Corruption corruption) {
  if (findings_.size() < kMaxUnreadFindings) findings_.push_back(std::move(corruption));
}

void Sanitizer::remove_tags(Span span) {
  auto entry = history_.upper_bound(span.begin);
  for (; entry != history_.end() && entry->second.span.begin < span.end; ++entry) {
    const Piece& piece = entry->second;
    const Span part = overlap({piece.span.begin, std::min(piece.tags_end, piece.span.end)}, span);
    if (part.begin < part.end) device_.fill(part, device_.word, 0);
  }
}

std::vector<Sanitizer::Piece> Sanitizer::overlapping(Span span) const {
  std::vector<Piece> found;
  auto entry = history_.upper_bound(span.begin);
  for (; entry != history_.end() && entry->second.span.begin < span.end; ++entry) {
    found.push_back(entry->second);
  }
  return found;
}

void Sanitizer::cut_history(Span span) {
  auto entry = history_.upper_bound(span.begin);
  while (entry != history_.end() && entry->second.span.begin < span.end) {
    Piece& piece = entry->second;
    if (piece.span.begin < span.begin) {
      history_.emplace_hint(entry, span.begin, piece)->second.span.end = span.begin;
    }
    piece.span.begin = span.end;
    entry = piece.span.end > span.end ? history_.end() : history_.erase(entry);
  }
}

const BlockInfo* Sanitizer::last_tenant(u64 address) const {
  const auto entry = history_.upper_bound(address);
  const bool found = entry != history_.end() && entry->second.span.begin <= address;
  return found ? &entry->second.block : nullptr;
}

std::vector<Stream> Sanitizer::streams() const {
  std::set<Stream> found;
  for (const Check& check : checks_) found.insert(check.stream);
  return {found.begin(), found.end()};
}

void Sanitizer::harvest(u64 through) {
  for (; harvested_ < through && !checks_.empty(); ++harvested_, checks_.pop_front()) {
    const u64 address = device_.results()[harvested_ % device_.result_count()];
    if (address == kIntact) continue;
    const Check& check = checks_.front();
    Corruption finding{check.overrun, address, {}, check.site};
    for (const Piece& piece : check.suspects) {
      if (piece.span.begin <= address && address < piece.span.end) finding.block = piece.block;
    }
    found(std::move(finding));
  }
}

std::vector<Corruption> Sanitizer::take_findings() { return std::exchange(findings_, {}); }

}  // namespace arena
