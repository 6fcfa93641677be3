// Debug mode's checks: stale writes and overruns.
//
// Guards are not written. Free memory holds poison, so a block's guards are simply the poison
// left on both sides of it, verified once when it is placed and again when it is reclaimed.
//
// On CUDA a check is queued work, and its result is read later by harvest. Whatever a finding
// must say is therefore copied when the check is queued.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "devices/device.h"
#include "heap/block_table.h"
#include "heap/counters.h"

namespace arena {

constexpr u64 kMinBackGuard = 64;  // the front guard is one unit of the device's alignment

struct Corruption {
  bool overrun;  // a guard changed; otherwise reclaimed memory did
  u64 address;
  BlockInfo block;  // id 0 if no block is known to have been there
  SiteId site;      // where it was noticed
};

class Sanitizer {
 public:
  Sanitizer(Device& device, CounterPage& counters) : device_(device), counters_(counters) {}

  // Checks memory that is about to be reused, and forgets which blocks were there.
  void check_reused(Span span, Stream stream, SiteId site);
  void check_free(Span span, Stream stream, SiteId site);
  void check_guards(const BlockInfo& block, Span whole, Stream stream, SiteId site);

  void remember(const BlockInfo& block, Span whole);
  void forget(Span span) { cut_history(span); }
  const BlockInfo* last_tenant(u64 address) const;

  // Checks queued so far, and the streams that must finish before harvest(that count).
  u64 queued() const { return harvested_ + checks_.size(); }
  u64 backlog() const { return checks_.size(); }
  std::vector<Stream> streams() const;
  void harvest(u64 through);
  bool has_findings() const { return !findings_.empty(); }
  std::vector<Corruption> take_findings();

 private:
  // The part of a dead block's memory that nothing has been placed on since.
  struct Piece {
    Span span;
    BlockInfo block;
  };

  struct Check {
    bool overrun;
    Stream stream;
    SiteId site;
    std::vector<Piece> suspects;
  };

  void queue(Span span, Check check);
  std::vector<Piece> overlapping(Span span) const;
  std::vector<Piece> cut_history(Span span);

  Device& device_;
  CounterPage& counters_;
  std::map<u64, Piece> history_;  // by span.end; disjoint, so bounded by the arena's size
  std::deque<Check> checks_;
  u64 harvested_ = 0;
  std::vector<Corruption> findings_;
};

}  // namespace arena
