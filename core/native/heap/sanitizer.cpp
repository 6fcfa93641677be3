#include "heap/sanitizer.h"

#include <algorithm>
#include <set>
#include <utility>

namespace arena {
namespace {

constexpr size_t kMaxUnreadFindings = 256;

}  // namespace

void Sanitizer::queue(Span span, Check check) {
  if (checks_.size() >= device_.result_count()) {
    ++counters_->skipped_checks;
    return;
  }
  u64* result = device_.results() + queued() % device_.result_count();
  *result = kIntact;
  device_.check(span, check.stream, result);
  checks_.push_back(std::move(check));
  if (!device_.queues_work) harvest(queued());
}

void Sanitizer::check_reused(Span span, Stream stream, SiteId site) {
  queue(span, {false, stream, site, cut_history(span)});
}

void Sanitizer::check_free(Span span, Stream stream, SiteId site) {
  // One span gives one finding, so each former block's part is checked by itself.
  u64 done = span.begin;
  for (Piece& piece : overlapping(span)) {
    const Span part{std::max(piece.span.begin, span.begin), std::min(piece.span.end, span.end)};
    if (done < part.begin) queue({done, part.begin}, {false, stream, site, {}});
    queue(part, {false, stream, site, {std::move(piece)}});
    done = part.end;
  }
  if (done < span.end) queue({done, span.end}, {false, stream, site, {}});
}

void Sanitizer::check_guards(const BlockInfo& block, Span whole, Stream stream, SiteId site) {
  queue({whole.begin, block.address}, {true, stream, site, {{whole, block}}});
  queue({block.address + block.size, whole.end}, {true, stream, site, {{whole, block}}});
}

std::vector<Sanitizer::Piece> Sanitizer::overlapping(Span span) const {
  std::vector<Piece> found;
  auto entry = history_.upper_bound(span.begin);
  for (; entry != history_.end() && entry->second.span.begin < span.end; ++entry) {
    found.push_back(entry->second);
  }
  return found;
}

std::vector<Sanitizer::Piece> Sanitizer::cut_history(Span span) {
  std::vector<Piece> found = overlapping(span);
  for (const Piece& piece : found) {
    history_.erase(piece.span.end);
    if (piece.span.begin < span.begin) remember(piece.block, {piece.span.begin, span.begin});
    if (piece.span.end > span.end) remember(piece.block, {span.end, piece.span.end});
  }
  return found;
}

void Sanitizer::remember(const BlockInfo& block, Span whole) {
  history_.insert_or_assign(whole.end, Piece{whole, block});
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
    if (address == kIntact || findings_.size() >= kMaxUnreadFindings) continue;
    const Check& check = checks_.front();
    Corruption finding{check.overrun, address, {}, check.site};
    for (const Piece& piece : check.suspects) {
      if (piece.span.begin <= address && address < piece.span.end) finding.block = piece.block;
    }
    findings_.push_back(std::move(finding));
  }
}

std::vector<Corruption> Sanitizer::take_findings() { return std::exchange(findings_, {}); }

}  // namespace arena
