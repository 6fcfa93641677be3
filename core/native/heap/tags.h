// Poison that says where it came from, for the arrays and tensors of a host arena in debug mode.
//
// The poison word is a NaN as float32 and as float64 whatever its low 19 bits hold, and a CPU
// keeps those bits through most arithmetic and conversions. A tag puts the number of an origin
// there. So a block that holds another block's tag was computed or copied from that block.
//
// A copy of freed memory is always a bug. Unwritten memory may be spare capacity, or be computed on
// and sliced away, so its tag is reported only once it reaches a scalar, or `report` is asked to.
#pragma once

#include <tsl/robin_map.h>

#include <unordered_map>
#include <vector>

#include "heap/block_table.h"

namespace arena {

constexpr u32 kTaggablePoison = 0x7FF80000;

// What a framework says about the block that it asks for.
struct Contents {
  bool array = false;  // NumPy's
  bool scalar = false;
  bool objects = false;  // it may hold pointers to Python objects
  bool zeroed = false;   // the hook overwrites all of it, so it needs no poison
  u8 float_bytes = 0;    // 4 or 8 for an array of floats or complex numbers
};

enum class Taint : u8 { kUnwritten, kFreed, kPastEnd };

struct BadRead {
  Taint taint;
  BlockInfo block;
  SiteId site;  // that made the first result with the block's tag; 0 if unknown
};

class Tags {
 public:
  // The word for a block's memory. Blocks of like size from the same lines share one.
  u32 issue(Taint taint, const BlockInfo& block, bool scalar);
  // A tag as a signalling NaN of that width. Arithmetic changes it, and its result has the tag.
  static u32 signalling(u32 word, u8 float_bytes);

  u64 next_birth() { return ++births_; }

  // A block that may have been computed from others.
  struct Result {
    Span span;
    Contents contents;
    u32 own_word;
    u64 birth;
    SiteId site;
  };
  void scan(const Result& result);

  // `bits` are a float64's, or a float32's given twice.
  bool is_tag(u64 bits) { return origin_of(bits); }
  void report(u64 bits);
  // Turns any arena's tags in a copy of some memory into what plain poison would have become.
  static void strip(Span span);

  bool has_bad_reads() const { return !due_.empty(); }
  std::vector<BadRead> take_bad_reads();

 private:
  struct Origin {
    BadRead read;
    bool scalar;
    u64 issued;                  // the count of births then
    u64 first_result = ~u64{0};  // the birth of the block that read.site allocated
    bool reported = false;
  };

  struct Hash {
    size_t operator()(u64 key) const { return (key * 0x9E3779B97F4A7C15ull) >> 32; }
  };

  Origin* origin_of(u64 bits);
  void found_in(const Result& result, Origin& origin);
  void make_due(Origin& origin);

  std::unordered_map<u32, Origin> origins_;  // by number
  tsl::robin_map<u64, u32, Hash> numbers_;
  u32 counts_[2] = {};  // of the even numbers in use, and of the odd ones
  std::vector<const Origin*> due_;
  u64 births_ = 0;
};

}  // namespace arena
