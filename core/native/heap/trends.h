// Debug mode's count of each call site's live bytes, and how it changes from step to step.
#pragma once

#include <vector>

#include "types.h"

namespace arena {

struct Leak {
  SiteId site;
  u64 bytes, steps;
  double bytes_per_step;
};

class Trends {
 public:
  void count(SiteId site, std::int64_t bytes);
  void end_step(u64 step);
  std::vector<Leak> leaks(u64 step) const;

 private:
  // A site's live bytes at step ends. A rise is a new peak.
  struct Trend {
    u64 bytes = 0, sampled = 0, peak = 0, deepest_dip = 0;
    u64 rises = 0, first_step = 0, first_bytes = 0, last_step = 0;
  };

  std::vector<Trend> trends_;  // by site
};

}  // namespace arena
