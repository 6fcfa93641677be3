// Words that all of the native core shares.
//
//   range   a run of addresses that is mapped and given to the arena: one or more segments
//   node    a piece of a range, free or taken (placement.h)
//   lane    the free nodes that one stream may take without waiting (pool.h)
//   block   what an allocation returns, named by slot and generation (block_table.h)
#pragma once

#include <cstdint>
#include <stdexcept>

namespace arena {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;

using Stream = u64;  // a CUstream, or the address of a HostStream; 0 on the host is the CPU itself
using NodeId = u32;
using LaneId = u16;
using Slot = u32;
using BlockId = u64;
using ScopeId = u64;
using CaptureId = u32;
using SiteId = u32;  // a place in the user's code; 0 is unknown

#ifdef ARENA_CHECKED
constexpr bool kChecked = true;  // the heap asserts its invariants
#else
constexpr bool kChecked = false;
#endif

constexpr u32 kNone = 0;  // entry 0 of every table is unused
constexpr u64 kAlignment = 256;
constexpr u64 kMaxBlockBytes = u64{1} << 46;

constexpr Stream kDefaultStream = 1;  // CUDA's legacy default stream
// Stands for a CUDA stream whose handle may be destroyed. Only a wait for the device follows it.
constexpr Stream kEveryStream = 3;

constexpr u64 align_up(u64 bytes, u64 unit = kAlignment) { return (bytes + unit - 1) & ~(unit - 1); }

struct Span {
  u64 begin, end;
  u64 size() const { return end - begin; }
};

// Each reaches Python as the exception of the same name.
struct ScopeError : std::logic_error {
  using logic_error::logic_error;
};
struct CaptureError : std::logic_error {
  using logic_error::logic_error;
};
struct UseAfterFreeError : std::logic_error {
  using logic_error::logic_error;
};

}  // namespace arena
