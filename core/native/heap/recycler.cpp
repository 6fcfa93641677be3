#include "heap/recycler.h"

#include <algorithm>
#include <utility>

namespace arena {

void Recycler::retire(Slot slot) {
  const Block& block = blocks_[slot];
  if (!block.node) return;
  const bool plain = !poison_ && !(block.flags & (kManyStreams | kByAddress));
  if (plain && (device_.queues_work || HostStream::idle(block.stream))) return give_back(slot);
  Waiting waiting{slot};
  if (advance(waiting, false)) return;
  ++blocks_[slot].references;
  waiting_.push_back(std::move(waiting));
}

void Recycler::retire_remnant(Slot slot) {
  if (!blocks_.detail(slot).remnant) return;  // still waiting, so it will go back whole
  const Slot remnant = blocks_.acquire();
  Block& block = blocks_[remnant];
  const u32 generation = block.generation;
  block = blocks_[slot];
  block.generation = generation;
  block.node = std::exchange(blocks_.edit_detail(slot).remnant, kNone);
  block.size = 0;
  block.list = kNoList;
  block.references = 1;
  block.flags = kRemnant | (block.flags & kStreamOwned);
  retire(remnant);
  blocks_.unreference(remnant);
}

void Recycler::collect(bool force) {
  const auto done = [&](Waiting& waiting) {
    if (!advance(waiting, force)) return false;
    blocks_.unreference(waiting.slot);
    return true;
  };
  waiting_.erase(std::remove_if(waiting_.begin(), waiting_.end(), done), waiting_.end());
  for (auto next = postponed_.begin(); next != postponed_.end();) {
    if (const Stream stream = next++->first; pool_.may_poison(stream)) resume(stream);
  }
  device_.flush();  // a fill must be queued before anything checks or reuses its memory
}

void Recycler::postpone(Slot slot, Stream stream) {
  ++blocks_[slot].references;
  Postponed& postponed = postponed_[stream];
  postponed.slots.push_back(slot);
  postponed.bytes += pool_.span(blocks_[slot].node).size();
}

void Recycler::resume(Stream stream) {
  const auto entry = postponed_.extract(stream);
  for (const Slot slot : entry.mapped().slots) {
    recycle(slot);
    blocks_.unreference(slot);
  }
}

void Recycler::relieve(Stream stream) {
  const auto found = postponed_.find(stream);
  if (found == postponed_.end() || found->second.bytes <= kMaxPostponedBytes) return;
  if (!pool_.frozen(stream)) resume(stream);
  device_.flush();
}

bool Recycler::withholds() const {
  const auto drains = [&](const Waiting& waiting) { return drainable(waiting.slot); };
  return !postponed_.empty() || std::any_of(waiting_.begin(), waiting_.end(), drains);
}

std::vector<Slot> Recycler::begin_drain() {
  // The arena's stream waits for the fences, because the drain does not cover another GPU's
  // streams.
  const auto taken = [&](Waiting& waiting) {
    if (!drainable(waiting.slot) || frozen(waiting)) return false;
    streams_done(waiting, false);
    for (const Fence fence : waiting.fences) {
      device_.order(pool_.home(), fence, false);
      device_.release(fence);
    }
    postponed_[kEveryStream].slots.push_back(waiting.slot);
    return true;
  };
  waiting_.erase(std::remove_if(waiting_.begin(), waiting_.end(), taken), waiting_.end());
  std::vector<Slot> slots;
  for (const auto& [stream, postponed] : std::exchange(postponed_, {})) {
    slots.insert(slots.end(), postponed.slots.begin(), postponed.slots.end());
  }
  return slots;
}

void Recycler::finish_drain(const std::vector<Slot>& slots) {
  for (const Slot slot : slots) {
    Block& block = blocks_[slot];
    block.stream = pool_.home();
    block.lane = pool_.send_home(block.lane);
    recycle(slot);
    blocks_.unreference(slot);
  }
}

std::vector<Stream> Recycler::awaited() const {
  std::vector<Stream> streams;
  for (const Waiting& waiting : waiting_) {
    if (blocks_[waiting.slot].flags & kStreamOwned) continue;  // its streams may be destroyed
    for (const Fence& fence : waiting.fences) streams.push_back(fence.stream);
  }
  return streams;
}

CaptureId Recycler::frozen(const Waiting& waiting) {
  CaptureId capture = pool_.frozen(blocks_[waiting.slot].stream);
  if (waiting.fenced) return capture;  // its other streams are not needed again, and may be gone
  for (const Stream stream : blocks_.detail(waiting.slot).streams) {
    if (!capture) capture = pool_.frozen(stream);
  }
  return capture;
}

bool Recycler::advance(Waiting& waiting, bool force) {
  const Block& block = blocks_[waiting.slot];
  const bool needs_events = device_.queues_work && block.flags & kManyStreams;
  const bool owned =
      block.flags & kStreamOwned || pool_.frameworks().may_be_destroyed(block.stream);
  const CaptureId capture = poison_ || needs_events ? frozen(waiting) : 0;
  if (capture && poison_ && !std::exchange(waiting.counted, true)) pool_.skip_fill(capture);
  if (pool_.held(block.lane)) {
    // A capture reuses its own blocks unpoisoned, unless only an event could order that. A block
    // that a view or a framework still holds waits too, so that all of it is poisoned later.
    if (needs_events || (poison_ && blocks_.has_holder(waiting.slot))) return false;
  } else if (capture) {
    return false;
  }
  if (!streams_done(waiting, !owned && (force || poison_))) return false;
  const std::vector<Stream>& streams = blocks_.detail(waiting.slot).streams;
  if (needs_events && std::count(streams.begin(), streams.end(), kEveryStream)) {
    postpone(waiting.slot, kEveryStream);
  } else if (poison_ && owned && !pool_.held(block.lane)) {
    postpone(waiting.slot, block.stream);
    if (pool_.may_poison(block.stream)) resume(block.stream);
  } else {
    recycle(waiting.slot);
  }
  return true;
}

bool Recycler::streams_done(Waiting& waiting, bool force) {
  const Stream home = blocks_[waiting.slot].stream;
  std::vector<Fence>& fences = waiting.fences;
  if (!std::exchange(waiting.fenced, true)) {
    const auto fence = [&](Stream stream) {
      const bool needed = device_.queues_work ? stream != home && stream != kEveryStream
                                              : !HostStream::idle(stream);
      if (needed) fences.push_back(device_.mark(stream));
    };
    fence(home);
    for (const Stream stream : blocks_.detail(waiting.slot).streams) fence(stream);
  }
  for (; !fences.empty(); fences.pop_back()) {
    if (force && device_.queues_work) {
      device_.order(home, fences.back(), false);
    } else if (!device_.passed(fences.back())) {
      return false;
    }
    device_.release(fences.back());
  }
  return true;
}

void Recycler::recycle(Slot slot) {
  Block& block = blocks_[slot];
  const Span whole = pool_.span(block.node);
  const bool poisons = poison_ && !pool_.held(block.lane);
  const bool watched = sanitizer_ && poisons && !(block.flags & kRemnant);
  // Debug mode does not poison a remnant again, since that would hide a stale write to it.
  if (watched) {
    pool_.poison(sanitizer_->bury(blocks_.info(slot), whole, block.stream), block.lane);
  } else if (poisons && !sanitizer_) {
    pool_.poison(whole, block.lane);
  }
  block.flags &= ~kGuarded;

  // The framework will free this address later, and must not find another block there.
  if (block.flags & kByAddress) {
    const u64 kept = align_up(block.address + 1, device_.alignment) - whole.begin;
    if (watched) sanitizer_->remember(blocks_.info(slot), {whole.begin, whole.begin + kept});
    blocks_.edit_detail(slot).remnant = block.node;
    block.node = kept < whole.size() ? pool_.split(block.node, kept, block.lane) : kNone;
    if (!block.node) return;
  }
  if (!watched) return give_back(slot);
  whole.size() <= quarantine_bytes_ ? quarantine(slot) : release(slot);
}

void Recycler::release(Slot slot) {
  sanitizer_->remember(blocks_.info(slot), pool_.span(blocks_[slot].node));
  give_back(slot);
}

void Recycler::quarantine(Slot slot) {
  Block& block = blocks_[slot];
  ++block.references;
  blocks_.link(slot, blocks_.has_holder(slot) ? kQuarantineViewed : kQuarantine);
  counters_->quarantined_bytes += pool_.span(block.node).size();
  sanitizer_->quarantine(blocks_.info(slot), pool_.span(block.node));
  shrink_quarantine(quarantine_bytes_);
}

void Recycler::shrink_quarantine(u64 limit) {
  while (counters_->quarantined_bytes > limit) {
    Slot slot = blocks_.first(kQuarantine);
    if (!slot) slot = blocks_.first(kQuarantineViewed);
    counters_->quarantined_bytes -= pool_.span(blocks_[slot].node).size();
    blocks_.unlink(slot);
    release(slot);
    blocks_.unreference(slot);
  }
}

void Recycler::last_view_gone(Slot slot) {
  if (blocks_[slot].list == kQuarantineViewed) blocks_.move(slot, kQuarantine);
}

void Recycler::check_quarantine(SiteId site) {
  blocks_.for_each([&](Slot slot) {
    const Block& block = blocks_[slot];
    const Stream stream = pool_.frameworks().or_home(block.stream);
    if (block.list == kQuarantine || block.list == kQuarantineViewed) {
      sanitizer_->check_quarantined(blocks_.info(slot), pool_.span(block.node), stream, site);
    }
    if (const NodeId remnant = blocks_.detail(slot).remnant) {
      sanitizer_->check_free(pool_.span(remnant), stream, site);
    }
  });
}

}  // namespace arena
