// Debug mode's checks of memory: stale writes, overruns and bad reads.
//
//   a live block's node   | guard | data: poison or a tag | edge | guard | trap, if any |
//   a dead block's node   | a tag, if it was a framework's on the host | poison |
//
// Guards hold a tiny finite number, because adding to a NaN leaves its bits as they were. Only a
// NumPy array of floats has an edge: a signalling NaN of its own width, which arithmetic changes
// too, and which gives its tag to whatever reads past the end.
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
#include "heap/tags.h"
#include "heap/traps.h"

namespace arena {

struct Corruption {
  bool overrun;  // a guard changed; otherwise reclaimed memory did
  u64 address;
  BlockInfo block;  // id 0 if no block is known to have been there
  SiteId site;      // where it was noticed
};

class Sanitizer {
 public:
  Sanitizer(Device& device, CounterPage& counters) : device_(device), counters_(counters) {}

  Tags tags;
  Traps traps;

  u64 footprint(u64 size) const;  // a block's size with its guards
  u64 address_in(Span whole, u64 size, Contents contents) const;

  // A block's life, in order. `whole` is its node. `is_private` is its Space.
  void admit(const BlockInfo& block, Span whole, Stream stream, Contents contents, bool is_private);
  void admit_unguarded(const BlockInfo& block, Span whole);
  // Checks a block that has died, and tags it. Returns the part that is to get plain poison.
  Span bury(const BlockInfo& block, Span whole, Stream stream);
  void quarantine(const BlockInfo& block, Span whole);
  // From here on the block is known by the addresses that nothing has been placed on since.
  void remember(const BlockInfo& block, Span part);

  void check_live(const BlockInfo& block, Span whole, Stream stream, SiteId site);
  void check_quarantined(const BlockInfo& block, Span whole, Stream stream, SiteId site);
  void check_free(Span span, Stream stream, SiteId site);
  void scan(const BlockInfo& block);  // for other blocks' tags
  // For a live block whose memory has been mapped anew. Plain poison is right for all dead memory.
  void write_guards(const BlockInfo& block, Span whole, Stream stream);

  void forget(Span span) { cut_history(span); }
  const BlockInfo* last_tenant(u64 address) const;

  // Checks queued so far, and the streams that must finish before harvest(that count).
  u64 queued() const { return harvested_ + checks_.size(); }
  u64 backlog() const { return checks_.size(); }
  std::vector<Stream> streams() const;
  void harvest(u64 through);
  bool has_findings() const { return !findings_.empty() || tags.has_bad_reads(); }
  std::vector<Corruption> take_findings();

 private:
  // How a block is watched.
  struct Watch {
    Contents contents;
    bool tagged = false, trapped = false;
    u32 word = 0, edge_word = 0;  // in its data (or once dead, its node), and in its edge
    u64 birth = 0;
    u64 tags_end = 0;  // once it is dead
  };

  // A part of a dead block's node. It holds `word` up to `tags_end`, and poison from there.
  struct Piece {
    Span span;
    BlockInfo block;
    u32 word;
    u64 tags_end;
  };

  struct Check {
    bool overrun;
    Stream stream;
    SiteId site;
    std::vector<Piece> suspects;
  };

  Watch& watch_of(const BlockInfo& block) { return watches_[static_cast<Slot>(block.id)]; }
  template <class Visit>
  void for_each_guard(const BlockInfo& block, Span whole, Visit visit);
  void check_guards(const BlockInfo& block, Span whole, Stream stream, SiteId site);
  void check_piece(const Piece& piece, Span part, Stream stream, SiteId site);
  void check(Span span, u32 word, Stream stream, SiteId site, const BlockInfo* block, bool overrun);
  void queue(Span span, u32 word, Check check);
  void found(Corruption corruption);
  void remove_tags(Span span);
  std::vector<Piece> overlapping(Span span) const;
  void cut_history(Span span);

  Device& device_;
  CounterPage& counters_;
  std::vector<Watch> watches_;    // by slot
  std::map<u64, Piece> history_;  // by span.end; disjoint, so bounded by the arena's size
  std::deque<Check> checks_;
  u64 harvested_ = 0;
  std::vector<Corruption> findings_;
};

}  // namespace arena
