// The address space, as seen by the allocation calls and the two ways of sharing memory.
#pragma once

#include "driver.h"

namespace standin {

constexpr u64 kGranularity = 2 << 20;
constexpr unsigned kRead = 1, kReadWrite = 3;

// A memfd. The kernel keeps its pages while any process maps it or holds a descriptor.
struct Backing {
  int fd;
  u64 size;
  int device;
  u64 charged = 0;
  bool exportable = false;

  Backing(int fd, u64 size, int device) : fd(fd), size(size), device(device) {}
  Backing(const Backing&) = delete;
  ~Backing();
};

enum class Kind { kAllocation, kPooled, kPinned, kOpened, kMapped };

struct Mapping {
  Kind kind;
  u64 size;
  int device;
  std::shared_ptr<Backing> backing;
  std::map<int, unsigned> access = {};  // kMapped: by device
  int opens = 1;                        // kOpened
  bool freeing = false;                 // kPooled: a free is queued
};

struct Range {
  u64 size;
  bool reserved_by_caller;
};

extern const u64 page;
extern std::map<u64, Range>& ranges;
extern std::map<u64, Mapping>& mappings;

template <class Table>
auto containing(Table& table, u64 address) {
  auto it = table.upper_bound(address);
  if (it == table.begin()) return table.end();
  --it;
  return address - it->first < it->second.size ? it : table.end();
}

template <class Table>
bool overlaps(Table& table, u64 address, u64 size) {
  const auto next = table.lower_bound(address);
  return containing(table, address) != table.end() ||
         (next != table.end() && next->first - address < size);
}

u64 take_range(u64 size, u64 alignment, bool reserved_by_caller);
std::shared_ptr<Backing> new_backing(const char* use, u64 size, int device, bool on_device);
int ordinal_of(int physical);
void map_at(u64 address, Mapping);
u64 map_anywhere(Kind, const std::shared_ptr<Backing>&);
void remove_mapping(u64 address);
Mapping& mapping_at(u64 address, std::initializer_list<Kind>);

// ---- ledger.cpp

// While one exists, no other process that shares the GPUs can allocate.
class LedgerLock {
 public:
  LedgerLock();
  LedgerLock(const LedgerLock&) = delete;
  ~LedgerLock();

 private:
  int fd_;
};

void charge(int device, long long bytes);
u64 free_bytes(int device);

// ---- sharing.cpp

bool exporter_is_gone(int fd);
u64 live_handles();
void define_sharing();

}  // namespace standin
