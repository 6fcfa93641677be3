// Free addresses that have no memory behind them, because their segments were given back.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "types.h"

namespace arena {

class Gaps {
 public:
  bool empty() const { return spans_.empty(); }
  void add(Span span) { spans_.emplace(span.end, span); }

  bool overlaps(Span span) const {
    const auto next = spans_.upper_bound(span.begin);
    return next != spans_.end() && next->second.begin < span.end;
  }

  std::vector<Span> all() const {
    std::vector<Span> found;
    for (const auto& [end, span] : spans_) found.push_back(span);
    return found;
  }

  // The parts of `span` that lie in no gap.
  std::vector<Span> outside(Span span) const {
    std::vector<Span> parts;
    auto next = spans_.upper_bound(span.begin);
    for (; next != spans_.end() && next->second.begin < span.end; ++next) {
      if (span.begin < next->second.begin) parts.push_back({span.begin, next->second.begin});
      span.begin = next->second.end;
    }
    if (span.begin < span.end) parts.push_back(span);
    return parts;
  }

  // Takes `span` out of the gaps, and returns the parts of it that were in them.
  std::vector<Span> cut(Span span) {
    std::vector<Span> parts;
    while (overlaps(span)) {
      const Span gap = spans_.extract(spans_.upper_bound(span.begin)).mapped();
      if (gap.begin < span.begin) add({gap.begin, span.begin});
      if (span.end < gap.end) add({span.end, gap.end});
      parts.push_back({std::max(gap.begin, span.begin), std::min(gap.end, span.end)});
    }
    return parts;
  }

 private:
  std::map<u64, Span> spans_;  // by end; disjoint
};

}  // namespace arena
