#include "heap/site_counts.h"

#include <algorithm>
#include <utility>

namespace arena {
namespace {

constexpr SiteId kMaxSites = 1 << 16;  // an rpc client chooses its own numbers
constexpr size_t kMaxNews = 1024;
constexpr u64 kFewestRises = 8;
constexpr u64 kLongClimbBytes = 16 << 20, kLongClimbRises = 32;

}  // namespace

SiteCounts::Site& SiteCounts::at(SiteId& site) {
  if (site >= kMaxSites) site = 0;
  if (site >= sites_.size()) sites_.resize(site + 1);
  return sites_[site];
}

void SiteCounts::born(SiteId id, u64 bytes) {
  Site& site = at(id);
  ++now_.clock;
  now_.volume += bytes;
  ++site.allocations;
  site.allocated_bytes += bytes;
  site.bytes += bytes;
  site.peak_bytes = std::max(site.peak_bytes, site.bytes);

  Burst& burst = site.burst;
  const u64 pause = now_.clock - burst.latest;
  if (4 * pause > now_.clock - burst.paused) burst = {burst.latest, now_.clock};
  burst.latest = now_.clock;
  burst.bytes += bytes;
  burst.largest = std::max(burst.largest, bytes);

  // Old blocks have gone while the climb goes on, so the site evicts, and its answer is void.
  if (site.watch.stopped()) site.watch = {};
  climb(id, 0, site.bytes - bytes, site.bytes);
}

void SiteCounts::climb(SiteId id, int index, u64 from, u64 to) {
  Site& site = sites_[id];
  Tier& tier = site.tiers[index];
  if (tier.falling) {
    tier = {from, from, 0, 0, now_, now_, false};
    if (index + 1 < static_cast<int>(site.tiers.size())) climb(id, index + 1, from, from);
  }
  // A small temporary on top of the last block is not a rise of its own.
  if (to <= tier.peak || 16 * (to - tier.peak) < tier.growth() / std::max<u64>(tier.rises, 1))
    return;
  tier.largest_rise = std::max(tier.largest_rise, to - tier.peak);
  tier.peak = to;
  tier.peaked = now_;
  if (++tier.rises < kFewestRises || tier.growth() < site.news_bytes) return;
  site.news_bytes = 2 * tier.growth();
  site.reported = index;
  report(id, index, false);
}

void SiteCounts::died(SiteId id, Span block) {
  Site& site = at(id);
  site.bytes -= block.size();
  if (!watched_operands_.empty()) watched_operands_.erase(block.begin);
  if (site.reported >= 0 && site.watch.covers(block)) site.watch.stop();
  for (size_t index = 0; index < site.tiers.size(); ++index) {
    const Tier& tier = site.tiers[index];
    if (!tier.falling && site.bytes < tier.peak - tier.growth() / 2) end_climb(id, index);
  }
}

void SiteCounts::end_climb(SiteId id, int index) {
  Site& site = sites_[id];
  Tier& tier = site.tiers[index];
  tier.falling = true;
  const bool is_long = tier.growth() >= kLongClimbBytes && tier.rises >= kLongClimbRises;
  if (index != site.reported) {
    if (is_long) report(id, index, true);
    return;
  }
  site.watch.stop();
  report(id, index, true);
  // A climb that repeats, as activations do, is watched again only if it looked like a leak.
  if (is_long && site.watch.touched() == Touched::kNo) site.news_bytes = tier.growth() / 4;
  site.watch = {};
  site.reported = -1;
}

void SiteCounts::end_step(u64 step) {
  now_.step = step;
  for (SiteId id = 0; id < sites_.size(); ++id) {
    Site& site = sites_[id];
    if (!site.trend.end_step(step, site.bytes) || site.reported >= 0) continue;
    const auto longest = std::max_element(
        site.tiers.begin(), site.tiers.end(), [](const Tier& one, const Tier& other) {
          return one.peaked.step - one.began.step < other.peaked.step - other.began.step;
        });
    report(id, longest - site.tiers.begin(), false);
  }
}

void SiteCounts::report(SiteId site, int tier, bool ended) {
  if (news_.size() < kMaxNews) news_.push_back(describe(site, tier, ended));
}

Climb SiteCounts::describe(SiteId id, int index, bool ended) {
  Site& site = sites_[id];
  const Tier& tier = site.tiers[index];
  Climb climb{id,
              ended,
              tier.growth(),
              tier.rises,
              tier.began.clock,
              tier.peaked.clock,
              tier.peaked.step - tier.began.step,
              tier.peaked.volume - tier.began.volume};
  const u64 midway = (tier.began.clock + tier.peaked.clock) / 2;
  for (const Site& other : sites_) {
    if (other.burst.paused > midway || other.burst.began <= tier.peaked.clock) continue;
    climb.allocated_afterwards += other.burst.bytes;
    climb.largest_afterwards = std::max(climb.largest_afterwards, other.burst.largest);
  }
  if (index == site.reported) climb.touched = site.watch.touched();
  return climb;
}

std::vector<Climb> SiteCounts::take_news() { return std::exchange(news_, {}); }

std::vector<Climb> SiteCounts::climbs() {
  std::vector<Climb> found;
  for (SiteId id = 0; id < sites_.size(); ++id) {
    if (sites_[id].reported >= 0) found.push_back(describe(id, sites_[id].reported, false));
  }
  return found;
}

void SiteCounts::watch(SiteId id, Span block, bool on_host) {
  Site& site = at(id);
  if (site.reported < 0 || !(on_host || sees_operands_)) return;
  site.watch.add(block, on_host);
  if (!on_host) watched_operands_[block.begin] = id;
}

void SiteCounts::note_operand(u64 block_address) {
  sees_operands_ = true;
  const auto entry = watched_operands_.find(block_address);
  if (entry != watched_operands_.end()) sites_[entry->second].watch.note_use(block_address);
}

std::vector<Leak> SiteCounts::leaks() const {
  std::vector<Leak> found;
  for (SiteId id = 0; id < sites_.size(); ++id)
    sites_[id].trend.add_if_growing(id, now_.step, found);
  return found;
}

std::vector<SiteTotal> SiteCounts::totals() const {
  std::vector<SiteTotal> found;
  for (SiteId id = 0; id < sites_.size(); ++id) {
    const Site& site = sites_[id];
    if (site.allocations)
      found.push_back({id, site.peak_bytes, site.allocated_bytes, site.allocations});
  }
  return found;
}

}  // namespace arena
