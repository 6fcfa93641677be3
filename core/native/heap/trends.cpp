#include "heap/trends.h"

#include <algorithm>

namespace arena {
namespace {

constexpr u64 kRisesForLeak = 8;

}  // namespace

bool Trend::end_step(u64 step, u64 bytes) {
  if (bytes <= peak_) {
    deepest_dip_ = std::max(deepest_dip_, peak_ - bytes);
    return false;
  }
  if (rises_++) {
    largest_rise_ = std::max(largest_rise_, bytes - peak_);
  } else {
    first_step_ = step;
    first_bytes_ = bytes;
  }
  last_step_ = step;
  peak_ = bytes;
  return rises_ >= kRisesForLeak && !(rises_ & (rises_ - 1));
}

void Trend::add_if_growing(SiteId site, u64 step, std::vector<Leak>& found) const {
  if (rises_ < kRisesForLeak) return;
  u64 growth = peak_ - first_bytes_;
  // One rise that outweighs all the others is state that was made once.
  if (2 * largest_rise_ > growth) growth = (growth - largest_rise_) * (rises_ - 1) / (rises_ - 2);
  // Sizes that merely vary, and a list that is flushed now and then, dip as far as they rise.
  if (growth <= 2 * deepest_dip_) return;
  // A buffer that filled up and then stayed level for twice its usual pause is no leak. Where
  // sizes vary too, peaks come irregularly.
  const u64 steps = last_step_ - first_step_, pause = step - last_step_;
  const bool irregular = deepest_dip_ && 8 * pause <= steps;
  if (pause * (rises_ - 1) > 2 * steps && !irregular) return;
  const u64 first_rise = std::min(first_bytes_, growth / (rises_ - 1));
  found.push_back({site, first_rise + growth, steps + 1, static_cast<double>(growth) / steps});
}

}  // namespace arena
