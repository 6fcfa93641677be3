// Tells whether anything has used some blocks, without changing what an access does.
//
// On the host, MADV_COLD clears the pages' accessed bits, and /proc/self/smaps counts the bits that
// are set in each mapping. MADV_DONTDUMP makes each watched span a mapping of its own, so that it
// is counted apart from its neighbours. A GPU has no such bits, so there the owner reports each
// use.
#pragma once

#include <map>

#include "types.h"

namespace arena {

enum class Touched : u8 { kUnknown, kNo, kYes };

class UseWatch {
 public:
  // On the host, this watches the whole pages within a block, if the kernel can.
  void add(Span block, bool on_host);
  bool covers(Span block) const;
  void note_use(u64 block_address);
  // Never kNo after a fork, since the child's accesses leave no mark in this process.
  Touched touched();
  // Forgets the accesses since the last call of `touched`.
  void rewind();
  // Stops watching, and keeps the answer as it is.
  void stop();
  bool stopped() const { return stopped_; }

 private:
  Span watched_part(Span block) const;

  std::map<u64, u64> spans_;  // from each one's beginning to its end
  u64 forks_ = 0;             // how many there had been when the watch began
  Touched answer_ = Touched::kUnknown;
  bool on_host_ = false, stopped_ = false;
};

}  // namespace arena
