// The address space, and plain device and pinned allocations.
//
// All addresses come from one inaccessible span, handed out in rotation. A stale pointer is
// therefore still known to be the driver's, and does not soon come to mean something else.
#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "streams.h"

namespace standin {

const u64 page = sysconf(_SC_PAGESIZE);
std::map<u64, Range>& ranges = immortal<std::map<u64, Range>>();
std::map<u64, Mapping>& mappings = immortal<std::map<u64, Mapping>>();

namespace {

constexpr int kHidden = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

u64 span_begin, span_end, cursor;

u64 round_up(u64 value, u64 unit) { return (value + unit - 1) / unit * unit; }
void* pointer(u64 address) { return reinterpret_cast<void*>(address); }

// Junk is sparse so that large allocations stay cheap. It is neither zeros nor all ones.
void write_junk(int fd, u64 size) {
  const std::vector<unsigned char> junk(std::min(size, page), 0xa7);
  const u64 stride = size <= (64 << 20) ? 64 << 10 : kGranularity;
  const auto write_at = [&](u64 at) {
    if (pwrite(fd, junk.data(), std::min<u64>(junk.size(), size - at), at) < 0) fail(kOutOfMemory);
  };
  for (u64 at = 0; at < size; at += stride) write_at(at);
  write_at(size - junk.size());
}

void memory_info(std::size_t* free, std::size_t* total) {
  if (free) *free = free_bytes(current_device());
  if (total) *total = settings().memory;
}

u64 allocate_as(Kind kind, u64 size) {
  require(size, "zero size");
  return map_anywhere(kind, new_backing("alloc", size, current_device(), kind != Kind::kPinned));
}

void allocate(u64* address, std::size_t size) {
  u64& result = out(address);
  result = allocate_as(Kind::kAllocation, size);
}

void free_device(u64 address) {
  if (!address) return;
  const Mapping& mapping = mapping_at(address, {Kind::kAllocation, Kind::kPooled});
  if (mapping.kind == Kind::kAllocation) wait_for_device(mapping.device);
  remove_mapping(address);
}

StreamPtr uncaptured_stream(Handle handle) {
  StreamPtr stream = use_stream(handle);
  if (stream->capture) refuse(kNotSupported, "the stand-in has no graph memory nodes");
  return stream;
}

void allocate_async(u64* address, std::size_t size, Handle stream) {
  u64& result = out(address);
  uncaptured_stream(stream);
  result = size ? allocate_as(Kind::kPooled, size) : 0;
}

void free_async(u64 address, Handle handle) {
  const StreamPtr stream = uncaptured_stream(handle);
  if (!address) return;
  mapping_at(address, {Kind::kAllocation, Kind::kPooled}).freeing = true;
  enqueue(stream, {Operation::kDeviceWork, [address] { remove_mapping(address); }});
}

void host_allocate(u64* address, std::size_t size, unsigned flags) {
  u64& result = out(address);
  require(flags < 8, "unknown flags");
  result = size ? allocate_as(Kind::kPinned, size) : 0;
}

void allocate_host(u64* address, std::size_t size) { host_allocate(address, size, 0); }

void free_host(u64 address) {
  if (!address) return;
  wait_for_device(mapping_at(address, {Kind::kPinned}).device);
  remove_mapping(address);
}

void host_device_pointer(u64* address, u64 host, unsigned flags) {
  require(flags == 0 && place_of(host) == Place::kPinned, "not pinned memory, or flags are set");
  out(address) = host;
}

void address_range(u64* base, std::size_t* size, u64 address) {
  const auto found = containing(mappings, address);
  if (found == mappings.end()) fail(kNotFound);
  if (base) *base = found->first;
  if (size) *size = found->second.size;
}

void pointer_attribute(void* data, int attribute, u64 address) {
  require(data, "null pointer argument");
  const auto found = containing(mappings, address);
  if (found == mappings.end()) fail(kInvalidValue);
  const Mapping& mapping = found->second;
  const bool pinned = mapping.kind == Kind::kPinned;
  const auto give = [&](auto value) { std::memcpy(data, &value, sizeof value); };
  switch (attribute) {
    case 1: return give(mapping.kind == Kind::kMapped ? 0 : context_of(mapping.device));
    case 2: return give(pinned ? 1 : 2);                          // MEMORY_TYPE
    case 3: return give(address);                                 // DEVICE_POINTER
    case 4: return pinned ? give(address) : fail(kInvalidValue);  // HOST_POINTER
    case 8: return give(false);                                   // IS_MANAGED
    case 9: return give(mapping.device);                          // DEVICE_ORDINAL
    case 11: return give(containing(ranges, address)->first);     // RANGE_START_ADDR
    case 12: return give(containing(ranges, address)->second.size);
    default: refuse(kNotSupported, "the stand-in lacks this attribute");
  }
}

unsigned access_for(const Mapping& mapping, int device, Window::Engine engine) {
  if (mapping.kind == Kind::kMapped) {
    const auto found = mapping.access.find(device);
    return found == mapping.access.end() ? 0 : found->second;
  }
  const bool reachable = mapping.kind == Kind::kPinned || mapping.device == device ||
                         engine == Window::kCopy || peer_access_enabled(device, mapping.device);
  return reachable ? kReadWrite : 0;
}

}  // namespace

Backing::~Backing() {
  close(fd);
  charge(device, -static_cast<long long>(charged));
}

u64 take_range(u64 size, u64 alignment, bool reserved_by_caller) {
  for (u64 bytes = 1ull << 40; !span_begin && bytes >= kGranularity; bytes /= 2) {
    void* span = mmap(nullptr, bytes, PROT_NONE, kHidden, -1, 0);
    if (span == MAP_FAILED) continue;
    span_begin = reinterpret_cast<u64>(span);
    span_end = span_begin + bytes;
    // Addresses differ between processes even without address space randomisation.
    cursor = span_begin + getpid() % 4096 * kGranularity;
  }
  if (size > span_end - span_begin) fail(kOutOfMemory);
  for (const u64 start : {cursor, span_begin}) {
    // The spare page keeps an overrun from landing in a neighbour.
    u64 at = round_up(start, alignment);
    for (auto it = ranges.lower_bound(start); it != ranges.end(); ++it) {
      if (it->first >= at + size + page) break;
      at = std::max(at, round_up(it->first + it->second.size + page, alignment));
    }
    if (at + size > span_end) continue;
    ranges[at] = {size, reserved_by_caller};
    cursor = at + round_up(size, page) + page;
    return at;
  }
  fail(kOutOfMemory);
}

// The name tells an importer what the descriptor is, and on which physical device.
std::shared_ptr<Backing> new_backing(const char* use, u64 size, int device, bool on_device) {
  const LedgerLock lock;
  if (on_device && size > free_bytes(device)) fail(kOutOfMemory);
  const std::string where = on_device ? std::to_string(settings().visible[device]) : "host";
  const std::string name = std::string("standin-") + use + "-" + where;
  const int fd = memfd_create(name.c_str(), MFD_CLOEXEC);
  if (fd < 0) fail(kOutOfMemory);
  auto backing = std::make_shared<Backing>(fd, size, device);
  if (size > (1ull << 40) || ftruncate(fd, size) != 0) fail(kOutOfMemory);
  write_junk(fd, size);
  backing->charged = on_device ? size : 0;
  charge(device, backing->charged);
  return backing;
}

int ordinal_of(int physical) {
  const std::vector<int>& visible = settings().visible;
  const auto found = std::find(visible.begin(), visible.end(), physical);
  if (found == visible.end()) fail(kInvalidDevice);
  return static_cast<int>(found - visible.begin());
}

void map_at(u64 address, Mapping mapping) {
  const int protection = mapping.kind == Kind::kPinned ? PROT_READ | PROT_WRITE : PROT_NONE;
  if (mmap(pointer(address), mapping.size, protection, MAP_SHARED | MAP_FIXED,
           mapping.backing->fd, 0) == MAP_FAILED) {
    fail(kOutOfMemory);
  }
  mappings.emplace(address, std::move(mapping));
}

u64 map_anywhere(Kind kind, const std::shared_ptr<Backing>& backing) {
  const u64 address = take_range(backing->size, backing->size < kGranularity ? page : kGranularity,
                                 /*reserved_by_caller=*/false);
  map_at(address, {kind, backing->size, current_device(), backing});
  return address;
}

void remove_mapping(u64 address) {
  const auto found = mappings.find(address);
  if (found == mappings.end()) return;
  mmap(pointer(address), found->second.size, PROT_NONE, kHidden | MAP_FIXED, -1, 0);
  if (found->second.kind != Kind::kMapped) ranges.erase(address);
  mappings.erase(found);
}

Mapping& mapping_at(u64 address, std::initializer_list<Kind> kinds) {
  const char* why = "not the base of a live allocation of the right kind";
  Mapping& mapping = lookup(mappings, address, why, kInvalidValue);
  require(std::count(kinds.begin(), kinds.end(), mapping.kind) && !mapping.freeing, why);
  return mapping;
}

int owner_of(u64 address, int fallback) {
  const auto found = containing(mappings, address);
  const bool on_device = found != mappings.end() && found->second.kind != Kind::kPinned;
  return on_device ? found->second.device : fallback;
}

Place place_of(u64 address) {
  if (address < span_begin || address >= span_end) return Place::kPageable;
  const auto found = containing(mappings, address);
  const bool pinned = found != mappings.end() && found->second.kind == Kind::kPinned;
  return pinned ? Place::kPinned : Place::kDevice;
}

void Window::open(u64 address, u64 size, bool write) {
  while (size) {
    const auto found = containing(mappings, address);
    const unsigned access =
        found == mappings.end() ? 0 : access_for(found->second, device_, engine_);
    if (access < (write ? kReadWrite : kRead)) {
      char why[80];
      std::snprintf(why, sizeof why, "%s %s memory at %#llx", write ? "write to" : "read of",
                    access ? "read-only" : "unmapped or inaccessible", address);
      refuse(kIllegalAddress, why);
    }
    const Mapping& mapping = found->second;
    if (mapping.kind == Kind::kOpened && exporter_is_gone(mapping.backing->fd)) {
      note_violation("use of legacy IPC memory after its exporter freed it or exited");
    }
    const u64 bytes = std::min(size, found->first + mapping.size - address);
    if (mapping.kind != Kind::kPinned) {
      const u64 first = address / page * page;
      opened_.emplace_back(first, address + bytes - first);
      mprotect(pointer(first), opened_.back().second, PROT_READ | PROT_WRITE);
    }
    address += bytes;
    size -= bytes;
  }
}

bool Window::writable(u64 address, u64 size) const {
  for (u64 at = address; at - address < size;) {
    const auto found = containing(mappings, at);
    if (found == mappings.end()) return false;
    if (access_for(found->second, device_, engine_) != kReadWrite) return false;
    at = found->first + found->second.size;
  }
  return true;
}

Window::~Window() {
  for (const auto& [address, size] : opened_) mprotect(pointer(address), size, PROT_NONE);
}

// VMM mappings belong to the process, not to a context.
void reset_memory(int device) {
  std::vector<u64> owned;
  for (const auto& [base, mapping] : mappings) {
    if (mapping.device == device && mapping.kind != Kind::kMapped) owned.push_back(base);
  }
  for (const u64 base : owned) remove_mapping(base);
}

void count_memory(Census& census) {
  std::map<Kind, u64> counts;
  for (const auto& entry : mappings) counts[entry.second.kind] += entry.second.opens;
  census["allocations"] = counts[Kind::kAllocation] + counts[Kind::kPooled];
  census["pinned"] = counts[Kind::kPinned];
  census["ipc_opens"] = counts[Kind::kOpened];
  census["mappings"] = counts[Kind::kMapped];
  census["handles"] = live_handles();
  census["reservations"] = std::count_if(ranges.begin(), ranges.end(), [](const auto& entry) {
    return entry.second.reserved_by_caller;
  });
}

void define_memory() {
  define<memory_info>("cuMemGetInfo", kContext);
  define<allocate>("cuMemAlloc", kContext | kUnsafe);
  define<free_device>("cuMemFree", kContext | kUnsafe);
  define<allocate_async>("cuMemAllocAsync", kContext);
  define<free_async>("cuMemFreeAsync", kContext);
  define<host_allocate>("cuMemHostAlloc", kContext | kUnsafe);
  define<allocate_host>("cuMemAllocHost", kContext | kUnsafe);
  define<free_host>("cuMemFreeHost", kContext | kUnsafe);
  define<host_device_pointer>("cuMemHostGetDevicePointer", kContext);
  define<address_range>("cuMemGetAddressRange", kContext);
  define<pointer_attribute>("cuPointerGetAttribute", kHealthy);
  define_sharing();
}

}  // namespace standin
