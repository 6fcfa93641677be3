#include "heap/traps.h"

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>

namespace arena {
namespace {

constexpr u64 kMinFrontGuard = 128;  // leaves 64 bytes, however the block is aligned

bool set_access(Span pages, int protection) {
  return !mprotect(reinterpret_cast<void*>(pages.begin), pages.size(), protection);
}

}  // namespace

void Traps::enable() {
  u64 mappings = 65530;  // the kernel's default
  std::ifstream("/proc/sys/vm/max_map_count") >> mappings;
  page_ = sysconf(_SC_PAGESIZE);
  budget_ = mappings * 3 / 8;  // leaves the program a quarter of them
}

// One page is protected, and one is lost because a node may begin anywhere in a page.
u64 Traps::node_bytes(u64 size) const { return align_up(size + kMinFrontGuard, page_) + 2 * page_; }

Span Traps::pages_in(Span whole) const {
  return {align_up(whole.begin, page_), whole.end & ~(page_ - 1)};
}

Span Traps::last_page(Span whole) const {
  const u64 end = pages_in(whole).end;
  return {end - page_, end};
}

bool Traps::protect(Span pages, const BlockInfo& block) {
  if (pages.begin >= pages.end || !set_access(pages, PROT_NONE)) return false;
  traps_.insert_or_assign(pages.end, Trap{pages, block});
  return true;
}

void Traps::remove(Span whole) {
  const auto entry = traps_.upper_bound(whole.begin);
  if (entry == traps_.end() || entry->first > whole.end) return;
  set_access(entry->second.pages, PROT_READ | PROT_WRITE);
  traps_.erase(entry);
}

const Traps::Trap* Traps::find(u64 address) const {
  const auto entry = traps_.upper_bound(address);
  return entry != traps_.end() && entry->second.pages.begin <= address ? &entry->second : nullptr;
}

std::optional<BlockInfo> Traps::at(u64 address) const {
  const Trap* trap = find(address);
  return trap ? std::optional(trap->block) : std::nullopt;
}

void Traps::lift(u64 address) {
  if (const Trap* trap = find(address)) set_access(trap->pages, PROT_READ | PROT_WRITE);
}

}  // namespace arena
