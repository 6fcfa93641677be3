// Inaccessible pages on the host, so that a bad access faults where it is made.
//
// A block ends where a page begins, and that page is protected. In quarantine all of its pages are.
// Each protected block costs the process two mappings, of which the kernel allows only so many.
// Blocks past that number are placed as usual, and have poison and guards only.
#pragma once

#include <map>
#include <optional>

#include "heap/block_table.h"

namespace arena {

class Traps {
 public:
  void enable();

  // The size of the node that a block needs for a trap, or 0 if it is to have none.
  u64 footprint(u64 size) const { return traps_.size() < budget_ ? node_bytes(size) : 0; }
  bool fits(u64 size, Span whole) const { return page_ && whole.size() >= node_bytes(size); }
  // The page to protect in a node of that size.
  Span last_page(Span whole) const;

  // Each is false if the kernel refuses.
  bool protect_end(const BlockInfo& block, Span whole) { return protect(last_page(whole), block); }
  bool protect_all(const BlockInfo& block, Span whole) { return protect(pages_in(whole), block); }
  void remove(Span whole);

  // The block whose trap is at `address`.
  std::optional<BlockInfo> at(u64 address) const;
  // Lets accesses to that trap through. `at` still finds it, for threads that have already faulted.
  void lift(u64 address);

  void count_miss() { missed_ += budget_ != 0; }
  u64 missed() const { return missed_; }  // blocks that got no trap

 private:
  struct Trap {
    Span pages;
    BlockInfo block;
  };

  u64 node_bytes(u64 size) const;
  Span pages_in(Span whole) const;
  bool protect(Span pages, const BlockInfo& block);
  const Trap* find(u64 address) const;

  u64 page_ = 0, budget_ = 0, missed_ = 0;
  std::map<u64, Trap> traps_;  // by pages.end
};

}  // namespace arena
