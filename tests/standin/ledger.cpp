// How much of a device's memory is in use.
//
// Processes share their GPUs when STANDIN_LEDGER names the same file, which lists their pids. An
// allocation is a memfd, so it counts once for as long as any of them has a descriptor for it.
// That stays right when a process passes a descriptor on, or dies.
#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <fstream>

#include "memory.h"

namespace standin {
namespace {

auto& charged = immortal<std::map<int, u64>>();

// Adds the size of each allocation on a physical device that one process holds, by inode.
void find_allocations(int pid, int physical, std::map<ino_t, u64>& sizes) {
  DIR* const descriptors = opendir(("/proc/" + std::to_string(pid) + "/fd").c_str());
  if (!descriptors) return;
  while (const dirent* entry = readdir(descriptors)) {
    char target[128] = {};
    int found;
    struct stat status;
    if (readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target - 1) > 0 &&
        std::sscanf(target, "/memfd:standin-%*[a-z]-%d", &found) == 1 && found == physical &&
        fstatat(dirfd(descriptors), entry->d_name, &status, 0) == 0) {
      sizes[status.st_ino] = status.st_size;
    }
  }
  closedir(descriptors);
}

}  // namespace

void join_ledger() {
  if (settings().ledger.empty()) return;
  std::ofstream(settings().ledger, std::ios::app) << getpid() << '\n';
}

LedgerLock::LedgerLock() : fd_(open(settings().ledger.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (fd_ >= 0) flock(fd_, LOCK_EX);
}

LedgerLock::~LedgerLock() {
  if (fd_ >= 0) close(fd_);
}

void charge(int device, long long bytes) { charged[device] += bytes; }

u64 free_bytes(int device) {
  u64 used = charged[device];
  if (std::ifstream pids{settings().ledger}) {
    std::map<ino_t, u64> sizes;
    for (int pid; pids >> pid;) find_allocations(pid, settings().visible[device], sizes);
    used = 0;
    for (const auto& [inode, size] : sizes) used += size;
  }
  return settings().memory - std::min(used, settings().memory);
}

}  // namespace standin
