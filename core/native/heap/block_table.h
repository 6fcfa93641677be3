// The block table. A block's id is its slot and the slot's generation, so an id that has outlived
// its block never matches the next block in that slot.
//
// A slot is reused only once nothing refers to it. Until then it records why the block died, so an
// error can name the step or scope that reclaimed it without any log.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "types.h"

namespace arena {

enum class Fate : u8 { kLive, kFreed, kDropped, kScope, kStep, kReset, kClosed };

enum BlockFlag : u16 {
  kPersistent = 1 << 0,
  kFramework = 1 << 1,  // a framework allocated it and has not freed it yet
  kByAddress = 1 << 2,  // ... and will name it by address when it does
  kKept = 1 << 3,
  kFreeOnUnpin = 1 << 4,
  kSurvivor = 1 << 5,
  kViewed = 1 << 6,        // a raw view of it was made at some time
  kManyStreams = 1 << 7,   // Detail::streams is not empty
  kGuarded = 1 << 8,       // it lies between guards
  kRemnant = 1 << 9,       // not a block: the start of one, kept for a late free
  kDetailed = 1 << 10,     // its Detail was written
  kStreamOwned = 1 << 11,  // a framework's on CUDA: once freed, it still belongs to its stream
  kForeign = 1 << 12,      // another allocator placed it, so it has no node
};

struct ScopeLabel {
  std::string name;
  u32 depth;
};

using ListId = u32;
enum : ListId { kNoList, kLoose, kNewborn, kQuarantine, kQuarantineViewed, kFirstScopeList };

// What every allocation and free touches: one cache line.
struct alignas(64) Block {
  u64 address, size;
  Stream stream;
  NodeId node;  // kNone if it has no memory (any more)
  u32 generation;
  ListId list;
  Slot previous, next;  // in that list; `next` also chains spare slots
  u32 references;       // one for its owner, one while it is live, and one for each view or queue
  u32 pins;
  u32 died_step;
  LaneId lane;
  u16 flags;
  Fate fate;
};

// What only some blocks need. A block without kDetailed reads as having the empty entry 0.
struct Detail {
  std::vector<Stream> streams;
  std::shared_ptr<const ScopeLabel> scope;  // the scope that reclaimed it
  SiteId born_site = 0, died_site = 0, view_site = 0;
  u32 born_step = 0;
  u64 born_clock = 0;  // in debug mode, the number of allocations up to this one
  u32 views = 0;
  NodeId remnant = kNone;
};

// A copy of what is known about a block, for reports.
struct BlockInfo {
  BlockId id = 0;
  u64 address = 0, size = 0;
  Fate fate = Fate::kLive;
  u16 flags = 0;
  u32 pins = 0, views = 0, born_step = 0, died_step = 0;
  SiteId born_site = 0, died_site = 0, view_site = 0;
  std::shared_ptr<const ScopeLabel> scope;  // its scope, or the scope that reclaimed it
};

class BlockTable {
 public:
  // Generations start at `seed`, so that another arena's ids are unknown here.
  explicit BlockTable(u32 seed) : blocks_(1), details_(1), lists_(kFirstScopeList), seed_(seed) {}

  size_t size() const { return blocks_.size(); }
  Block& operator[](Slot slot) { return blocks_[slot]; }
  const Detail& detail(Slot slot) const {
    return details_[blocks_[slot].flags & kDetailed ? slot : kNone];
  }
  Detail& edit_detail(Slot slot) {
    blocks_[slot].flags |= kDetailed;
    if (slot >= details_.size()) details_.resize(blocks_.size());
    return details_[slot];
  }

  // Whether a raw view or a framework can still reach the block's memory.
  bool has_holder(Slot slot) const {
    return blocks_[slot].flags & kFramework || detail(slot).views;
  }

  Slot acquire() {
    if (!spare_) {
      blocks_.emplace_back().generation = seed_;
      return static_cast<Slot>(blocks_.size() - 1);
    }
    return std::exchange(spare_, blocks_[spare_].next);
  }

  void unreference(Slot slot) {
    Block& block = blocks_[slot];
    if (--block.references) return;
    if (block.flags & kDetailed) details_[slot] = Detail{};
    ++block.generation;
    block.next = std::exchange(spare_, slot);
  }

  BlockId id(Slot slot) const { return u64{blocks_[slot].generation} << 32 | slot; }

  // The slot that still records this block, or kNone.
  Slot find(BlockId id) const {
    const Slot slot = static_cast<Slot>(id);
    const bool found =
        slot < blocks_.size() && blocks_[slot].generation == id >> 32 && blocks_[slot].references;
    return found ? slot : kNone;
  }

  bool ever_issued(BlockId id) const {
    const Slot slot = static_cast<Slot>(id);
    if (!slot || slot >= blocks_.size()) return false;
    return find(id) || static_cast<u32>(id >> 32) - seed_ < blocks_[slot].generation - seed_;
  }

  BlockInfo info(Slot slot) const {
    const Block& block = blocks_[slot];
    const Detail& more = detail(slot);
    return {id(slot),       block.address,  block.size,     block.fate,      block.flags,
            block.pins,     more.views,     more.born_step, block.died_step, more.born_site,
            more.died_site, more.view_site, more.scope};
  }

  template <class Visit>
  void for_each(Visit visit) {
    for (Slot slot = 1; slot < blocks_.size(); ++slot) {
      if (blocks_[slot].references) visit(slot);
    }
  }

  // Lists hold the oldest first. A block is in one at most.
  void open_list(ListId list) {
    if (list >= lists_.size()) lists_.resize(list + 1);
  }
  Slot first(ListId list) const { return lists_[list].first; }

  void link(Slot slot, ListId id) {
    Block& block = blocks_[slot];
    block.list = id;
    if (!id) return;
    List& list = lists_[id];
    block.previous = list.last;
    block.next = kNone;
    (list.last ? blocks_[list.last].next : list.first) = slot;
    list.last = slot;
  }

  void unlink(Slot slot) {
    Block& block = blocks_[slot];
    if (!block.list) return;
    List& list = lists_[block.list];
    (block.previous ? blocks_[block.previous].next : list.first) = block.next;
    (block.next ? blocks_[block.next].previous : list.last) = block.previous;
    block.list = kNoList;
  }

  void move(Slot slot, ListId list) {
    unlink(slot);
    link(slot, list);
  }

 private:
  struct List {
    Slot first = kNone, last = kNone;
  };

  std::vector<Block> blocks_;
  std::vector<Detail> details_;
  std::vector<List> lists_;
  Slot spare_ = kNone;
  const u32 seed_;
};

}  // namespace arena
