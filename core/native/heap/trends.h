// How each call site's live bytes change from the end of one step to the end of the next.
#pragma once

#include <vector>

#include "types.h"

namespace arena {

struct Leak {
  SiteId site;
  u64 bytes, steps;  // `bytes` leaves out what the site holds that does not grow
  double bytes_per_step;
};

// One site's trend. A rise is a new peak.
class Trend {
 public:
  // Returns true when the trend first has enough rises for a leak, and each time they double.
  bool end_step(u64 step, u64 bytes);
  // Adds the site to `found` if it is still growing at `step`.
  void add_if_growing(SiteId site, u64 step, std::vector<Leak>& found) const;

 private:
  u64 peak_ = 0, deepest_dip_ = 0, rises_ = 0, largest_rise_ = 0;
  u64 first_step_ = 0, first_bytes_ = 0, last_step_ = 0;
};

}  // namespace arena
