#include "heap/trends.h"

#include <algorithm>

namespace arena {
namespace {

constexpr u64 kRisesForLeak = 8;
constexpr SiteId kMaxSites = 1 << 16;  // an rpc client chooses its own numbers

}  // namespace

void Trends::count(SiteId site, std::int64_t bytes) {
  if (site >= kMaxSites) site = 0;
  if (site >= trends_.size()) trends_.resize(site + 1);
  trends_[site].bytes += static_cast<u64>(bytes);
}

void Trends::end_step(u64 step) {
  for (Trend& trend : trends_) {
    trend.sampled = trend.bytes;
    if (trend.bytes <= trend.peak) {
      trend.deepest_dip = std::max(trend.deepest_dip, trend.peak - trend.bytes);
      continue;
    }
    if (!trend.rises++) {
      trend.first_step = step;
      trend.first_bytes = trend.bytes;
    }
    trend.last_step = step;
    trend.peak = trend.bytes;
  }
}

std::vector<Leak> Trends::leaks(u64 step) const {
  std::vector<Leak> found;
  for (SiteId site = 0; site < trends_.size(); ++site) {
    const Trend& trend = trends_[site];
    // Sizes that merely vary, and a list that is flushed now and then, dip as far as they rise.
    const u64 growth = trend.peak - trend.first_bytes;
    if (trend.rises < kRisesForLeak || growth <= 2 * trend.deepest_dip) continue;
    // A buffer that filled up and then stayed level for twice its usual pause is no leak. Where
    // sizes vary too, peaks come irregularly.
    const u64 steps = trend.last_step - trend.first_step, pause = step - trend.last_step;
    const bool irregular = trend.deepest_dip && 8 * pause <= steps;
    if (pause * (trend.rises - 1) > 2 * steps && !irregular) continue;
    found.push_back({site, trend.sampled, steps + 1, static_cast<double>(growth) / steps});
  }
  return found;
}

}  // namespace arena
