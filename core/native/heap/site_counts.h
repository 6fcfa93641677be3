// Debug mode's counts for each call site, from which arena_client.runtime.leaks judges leaks.
//
// Time is counted in allocations, so a program needs no steps. A climb is a stretch of time in
// which a site's live bytes keep reaching new peaks. It ends when half of its growth is given back.
// A site's temporaries can hide a slower climb beneath them, so there are several tiers of climbs,
// and each tier follows the troughs between the climbs of the tier before it.
#pragma once

#include <array>
#include <unordered_map>
#include <vector>

#include "heap/trends.h"
#include "heap/use_watch.h"

namespace arena {

// arena_core.climbs describes the fields of these two.
struct Climb {
  SiteId site;
  bool ended;
  u64 bytes, rises, began, peaked, steps, allocated_meanwhile;
  u64 allocated_afterwards, largest_afterwards;
  Touched touched;
};

struct SiteTotal {
  SiteId site;
  u64 peak_bytes, allocated_bytes, allocations;
};

class SiteCounts {
 public:
  void born(SiteId site, u64 bytes);
  // Must come before the block is scanned or poisoned, which would count as touching it.
  void died(SiteId site, Span block);
  void end_step(u64 step);

  u64 clock() const { return now_.clock; }
  bool has_news() const { return !news_.empty() || now_.clock >= alarm_; }
  void set_alarm(u64 clock) { alarm_ = clock; }
  // The climbs that have doubled, and the large ones that have ended, since the last call.
  std::vector<Climb> take_news();
  std::vector<Climb> climbs();  // those that have been in the news and have not ended
  // A GPU's blocks can be watched only once some operator's arguments have been noted.
  void watch(SiteId site, Span block, bool on_host);
  void note_operand(u64 block_address);
  // Runs one of debug mode's own scans, whose reads are not uses.
  template <class Scan>
  void unwatched(Scan scan) {
    for (Site& site : sites_) site.watch.touched();
    scan();
    for (Site& site : sites_) site.watch.rewind();
  }
  std::vector<Leak> leaks() const;
  std::vector<SiteTotal> totals() const;

 private:
  static constexpr u64 kFirstNewsBytes = 4 << 20;

  struct Moment {
    u64 clock = 0, volume = 0, step = 0;  // `volume` is the sum of all allocations' sizes
  };

  struct Tier {
    u64 origin = 0, peak = 0, rises = 0, largest_rise = 0;
    Moment began, peaked;
    bool falling = true;
    u64 height() const { return peak - origin; }
    // One rise that is as large as many others is state that was made once, and is left out.
    u64 growth() const {
      const u64 rest = height() - largest_rise;
      return largest_rise * (rises - 1) > 16 * rest ? rest : height();
    }
  };

  // A site's allocations since its latest long pause, which lasted from `paused` to `began`.
  struct Burst {
    u64 paused = 0, began = 0, latest = 0, bytes = 0, largest = 0;
  };

  struct Site {
    u64 bytes = 0, peak_bytes = 0, allocated_bytes = 0, allocations = 0;
    u64 news_bytes = kFirstNewsBytes;
    std::array<Tier, 3> tiers;
    int reported = -1;  // the tier that is in the news
    Burst burst;
    Trend trend;
    UseWatch watch;
  };

  Site& at(SiteId& site);
  void climb(SiteId site, int tier, u64 from, u64 to);
  void end_climb(SiteId site, int tier);
  void report(SiteId site, int tier, bool ended);
  Climb describe(SiteId site, int tier, bool ended);

  std::vector<Site> sites_;
  std::vector<Climb> news_;
  std::unordered_map<u64, SiteId> watched_operands_;
  bool sees_operands_ = false;
  Moment now_;
  u64 alarm_ = ~u64{0};
};

}  // namespace arena
