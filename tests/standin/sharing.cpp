// The two ways of sharing device memory between processes.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "memory.h"
#include "streams.h"

namespace standin {
namespace {

// ---- Legacy IPC
//
// A handle names the exporter's descriptor, which the importer reopens through /proc. Like the
// real thing, that needs a shared PID namespace. The exporter holds a lock on the file until it
// frees the memory or dies.

struct IpcHandle {
  u64 magic, pid, fd, inode, size, physical, padding, check;
};
static_assert(sizeof(IpcHandle) == 64);
constexpr u64 kIpcMagic = 0x00ff'5374'616e'6400;

u64 inode_of(int fd) {
  struct stat status;
  return fstat(fd, &status) == 0 ? status.st_ino : 0;
}

void ipc_export(IpcHandle* handle, u64 address) {
  const Mapping& mapping = mapping_at(address, {Kind::kAllocation});
  const int fd = mapping.backing->fd;
  flock(fd, LOCK_EX | LOCK_NB);
  out(handle) = {kIpcMagic,    u64(getpid()), u64(fd), inode_of(fd),
                 mapping.size, u64(settings().visible[mapping.device]), 0, ~kIpcMagic};
}

void ipc_open(u64* address, IpcHandle handle, unsigned flags) {
  u64& result = out(address);
  require(flags <= 1, "unknown flags");
  require(handle.magic == kIpcMagic && handle.check == ~kIpcMagic, "not an IPC handle");
  require(handle.pid != u64(getpid()), "the exporter opened its own handle", kInvalidContext);
  for (auto& [base, mapping] : mappings) {
    if (mapping.kind != Kind::kOpened || inode_of(mapping.backing->fd) != handle.inode) continue;
    require(mapping.device == current_device(), "open in another context", kInvalidContext);
    ++mapping.opens;
    result = base;
    return;
  }
  const int device = ordinal_of(static_cast<int>(handle.physical));
  if (device != current_device()) fail(kInvalidDevice);  // the stand-in opens no peer's handle
  char path[64];
  std::snprintf(path, sizeof path, "/proc/%llu/fd/%llu", handle.pid, handle.fd);
  // The number may name another file by now, and opening some files has effects.
  struct stat status;
  if (stat(path, &status) != 0 || status.st_ino != handle.inode) fail(kInvalidHandle);
  const int fd = open(path, O_RDWR | O_CLOEXEC);
  if (fd < 0) fail(kInvalidHandle);
  result = map_anywhere(Kind::kOpened, std::make_shared<Backing>(fd, handle.size, device));
}

void ipc_close(u64 address) {
  if (--mapping_at(address, {Kind::kOpened}).opens == 0) remove_mapping(address);
}

// ---- Virtual memory management

constexpr int kPosixFd = 1, kPinnedType = 1, kDeviceLocation = 1;

auto& handles = immortal<std::map<Handle, std::shared_ptr<Backing>>>();

struct Location {
  int type, id;
};
struct Properties {
  int type, handle_types;
  Location location;
  void* win32_metadata;
  unsigned char compression, rdma_capable;
};
struct AccessDescription {
  Location location;
  unsigned flags;
};

int device_at(const Location& location) {
  require(location.type == kDeviceLocation, "the location is not a device");
  check_device(location.id);
  return location.id;
}

int device_for(const Properties* properties) {
  require(out(properties).type == kPinnedType, "the allocation type is not PINNED");
  require(!properties->win32_metadata, "Win32 metadata is set");
  if (properties->handle_types & ~kPosixFd) fail(kNotSupported);
  if (properties->rdma_capable && settings().integrated) fail(kInvalidDevice);
  return device_at(properties->location);
}

void require_granular(u64 size) {
  require(size && size % kGranularity == 0, "the size is not a multiple of the granularity");
}

Handle add_handle(std::shared_ptr<Backing> backing) {
  return handles.emplace(new_handle(), std::move(backing)).first->first;
}

std::shared_ptr<Backing>& find_handle(Handle handle) {
  return lookup(handles, handle, "not a live allocation handle", kInvalidValue);
}

void granularity(std::size_t* bytes, const Properties* properties, unsigned option) {
  device_for(properties);
  require(option <= 1, "unknown option");
  out(bytes) = kGranularity;
}

void create(Handle* handle, std::size_t size, const Properties* properties, u64 flags) {
  Handle& result = out(handle);
  require(flags == 0, "flags must be zero");
  require_granular(size);
  auto backing = new_backing("vmm", size, device_for(properties), /*on_device=*/true);
  backing->exportable = properties->handle_types == kPosixFd;
  result = add_handle(std::move(backing));
}

void release(Handle handle) {
  find_handle(handle);
  handles.erase(handle);
}

void retain(Handle* handle, u64 address) {
  Handle& result = out(handle);
  result = add_handle(mapping_at(address, {Kind::kMapped}).backing);
}

int duplicate(int fd) {
  const int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) fail(kOperatingSystem);
  return copy;
}

void export_fd(int* fd, Handle handle, int type, u64 flags) {
  int& result = out(fd);
  const Backing& backing = *find_handle(handle);
  require(type == kPosixFd && flags == 0, "wrong handle type, or flags are set");
  require(backing.exportable, "the handle type was not requested at creation");
  result = duplicate(backing.fd);
}

void import_fd(Handle* handle, std::intptr_t fd, int type) {
  Handle& result = out(handle);
  require(type == kPosixFd, "wrong handle type");
  char target[128] = {};
  int physical = 0;
  const std::string link = "/proc/self/fd/" + std::to_string(fd);
  require(readlink(link.c_str(), target, sizeof target - 1) > 0 &&
              std::sscanf(target, "/memfd:standin-vmm-%d", &physical) == 1,
          "not an exported descriptor");
  const int device = ordinal_of(physical);
  struct stat status;
  if (fstat(fd, &status) != 0) fail(kOperatingSystem);
  result = add_handle(std::make_shared<Backing>(duplicate(fd), status.st_size, device));
}

void reserve(u64* address, std::size_t size, std::size_t alignment, u64 hint, u64 flags) {
  u64& result = out(address);
  require_granular(size);
  require((alignment & (alignment - 1)) == 0, "the alignment is not a power of two");
  require(hint % page == 0 && flags == 0, "misaligned hint, or flags are set");
  result = take_range(size, std::max<u64>(alignment, kGranularity), /*reserved_by_caller=*/true);
}

void free_reservation(u64 address, std::size_t size) {
  const Range& range = lookup(ranges, address, "not a reservation", kInvalidValue);
  require(range.reserved_by_caller && range.size == size, "not exactly one reservation");
  require(!overlaps(mappings, address, size), "the reservation is still mapped");
  ranges.erase(address);
}

void map(u64 address, std::size_t size, std::size_t offset, Handle handle, u64 flags) {
  const std::shared_ptr<Backing>& backing = find_handle(handle);
  require_granular(size);
  require(address % kGranularity == 0 && flags == 0, "misaligned address, or flags are set");
  require(offset == 0, "the offset must be zero", kNotSupported);
  require(size <= backing->size, "the size exceeds the allocation");
  require(size == backing->size, "only whole allocations map", kNotSupported);
  const auto range = containing(ranges, address);
  require(range != ranges.end() && range->second.reserved_by_caller &&
              address + size <= range->first + range->second.size,
          "the range is not reserved");
  require(!overlaps(mappings, address, size), "the range is already mapped");
  map_at(address, {Kind::kMapped, size, backing->device, backing});
}

std::vector<u64> whole_mappings(u64 address, u64 size) {
  require_granular(size);
  std::vector<u64> bases;
  u64 at = address;
  for (; at - address < size; at += mapping_at(at, {Kind::kMapped}).size) bases.push_back(at);
  require(at - address == size, "the range splits a mapping");
  return bases;
}

// cuda.h says that this call and cuMemSetAccess may wait for the device. A program can count on
// neither outcome, so both calls take effect first, and then wait. Queued work on the range faults.
void unmap(u64 address, std::size_t size) {
  const std::vector<u64> bases = whole_mappings(address, size);
  const int device = mappings.at(address).device;
  for (const u64 base : bases) remove_mapping(base);
  finish_work_on(device);
}

void set_access(u64 address, std::size_t size, const AccessDescription* list, std::size_t count) {
  require(list && count, "no access descriptions");
  for (const u64 base : whole_mappings(address, size)) {
    for (const AccessDescription* entry = list; entry != list + count; ++entry) {
      require(entry->flags <= kReadWrite && entry->flags != 2, "unknown access flags");
      Mapping& mapping = mappings.at(base);
      const int device = device_at(entry->location);
      require(device == mapping.device || can_be_peers(device, mapping.device), "no peer access",
              kInvalidDevice);
      mapping.access[device] = entry->flags;
    }
  }
  finish_work_on(mappings.at(address).device);
}

void get_access(u64* flags, const Location* location, u64 address) {
  const auto found = containing(mappings, address);
  require(found != mappings.end() && found->second.kind == Kind::kMapped, "not mapped memory");
  out(flags) = found->second.access[device_at(out(location))];
}

}  // namespace

bool exporter_is_gone(int fd) { return flock(fd, LOCK_SH | LOCK_NB) == 0; }

u64 live_handles() { return handles.size(); }

void define_sharing() {
  define<ipc_export>("cuIpcGetMemHandle", kContext, "ipc");
  define<ipc_open>("cuIpcOpenMemHandle", kContext | kUnsafe, "ipc");
  define<ipc_close>("cuIpcCloseMemHandle", kContext | kUnsafe, "ipc");
  define<granularity>("cuMemGetAllocationGranularity", kInit, "vmm");
  define<create>("cuMemCreate", kHealthy | kUnsafe, "vmm");
  define<release>("cuMemRelease", kHealthy | kUnsafe, "vmm");
  define<retain>("cuMemRetainAllocationHandle", kHealthy, "vmm");
  define<export_fd>("cuMemExportToShareableHandle", kHealthy, "vmm");
  define<import_fd>("cuMemImportFromShareableHandle", kHealthy | kUnsafe, "vmm");
  // PyTorch's expandable segments reserve addresses in a capture of any mode.
  define<reserve>("cuMemAddressReserve", kHealthy, "vmm");
  define<free_reservation>("cuMemAddressFree", kHealthy | kUnsafe, "vmm");
  define<map>("cuMemMap", kHealthy | kUnsafe, "vmm");
  define<unmap>("cuMemUnmap", kHealthy | kUnsafe, "vmm");
  define<set_access>("cuMemSetAccess", kHealthy | kUnsafe, "vmm");
  define<get_access>("cuMemGetAccess", kHealthy, "vmm");
}

}  // namespace standin
