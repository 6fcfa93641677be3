// What PyTorch has allocated on one GPU, counted as its own allocator counts it.
#pragma once

#include <algorithm>
#include <array>
#include <mutex>

#include "types.h"

namespace arena {

class TorchFigures {
 public:
  using Figure = std::array<std::int64_t, 4>;  // indexed by Field
  using Pool = std::array<Figure, 3>;          // blocks, rounded bytes, requested bytes
  using Table = std::array<Pool, 3>;           // all, small blocks, large blocks

  static std::int64_t rounded(u64 size) { return (size + 511) & ~u64{511}; }

  // Counts an allocation (sign 1) or a free (sign -1), and returns the rounded bytes now in use.
  template <int sign>
  u64 count(u64 size) {
    const std::int64_t amounts[] = {1, rounded(size), static_cast<std::int64_t>(size)};
    const std::lock_guard lock(mutex_);
    for (Pool* pool : {&table_[0], &table_[size <= kLargestSmallBlock ? 1 : 2]}) {
      for (int i = 0; i < 3; ++i) {
        Figure& figure = (*pool)[i];
        figure[kCurrent] += sign * amounts[i];
        figure[sign > 0 ? kAllocated : kFreed] += amounts[i];
        if (sign > 0) figure[kPeak] = std::max(figure[kPeak], figure[kCurrent]);
      }
    }
    return table_[0][1][kCurrent];
  }

  u64 bytes_in_use() { return read(false, false)[0][1][kCurrent]; }

  // Returns the figures, after any reset that is asked for.
  Table read(bool reset_peaks, bool reset_totals) {
    const std::lock_guard lock(mutex_);
    for (Pool& pool : table_) {
      for (Figure& figure : pool) {
        if (reset_peaks) figure[kPeak] = figure[kCurrent];
        if (reset_totals) figure[kAllocated] = figure[kFreed] = 0;
      }
    }
    return table_;
  }

 private:
  enum Field { kCurrent, kPeak, kAllocated, kFreed };
  static constexpr u64 kLargestSmallBlock = 1 << 20;

  std::mutex mutex_;
  Table table_{};
};

}  // namespace arena
