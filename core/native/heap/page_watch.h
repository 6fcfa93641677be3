// Tells whether anything has read or written some host pages, without changing what an access does.
//
// MADV_COLD clears the pages' accessed bits, and /proc/self/smaps counts the bits that are set in
// each mapping. MADV_DONTDUMP makes each watched span a mapping of its own, so that it is counted
// apart from its neighbours.
#pragma once

#include <map>

#include "types.h"

namespace arena {

enum class Touched : u8 { kUnknown, kNo, kYes };

class PageWatch {
 public:
  // Watches the whole pages within a block, if it has any and the kernel can watch them.
  void add(Span block);
  bool covers(Span block) const;
  // Never kNo after a fork, since the child's accesses leave no mark in this process.
  Touched touched();
  // Stops watching, and keeps the answer as it is.
  void stop();
  bool stopped() const { return stopped_; }

 private:
  std::map<u64, u64> pages_;  // from each span's beginning to its end
  u64 forks_ = 0;             // how many there had been when the watch began
  Touched answer_ = Touched::kUnknown;
  bool stopped_ = false;
};

}  // namespace arena
