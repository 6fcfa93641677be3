// A vector for records that are visited at random. Once large it asks for huge pages, since with
// many live blocks a miss in the TLB would otherwise come with every miss in the cache.
#pragma once

#include <sys/mman.h>

#include <new>
#include <vector>

namespace arena {

template <class T>
struct HugePageAllocator {
  using value_type = T;
  static constexpr size_t kHugePage = 2 << 20;

  HugePageAllocator() = default;
  template <class Other>
  HugePageAllocator(const HugePageAllocator<Other>&) {}

  static std::align_val_t alignment(size_t count) {
    return std::align_val_t{count * sizeof(T) < kHugePage ? alignof(T) : kHugePage};
  }

  T* allocate(size_t count) {
    void* memory = ::operator new(count * sizeof(T), alignment(count));
    if (count * sizeof(T) >= kHugePage) madvise(memory, count * sizeof(T), MADV_HUGEPAGE);
    return static_cast<T*>(memory);
  }
  void deallocate(T* memory, size_t count) { ::operator delete(memory, alignment(count)); }

  bool operator==(const HugePageAllocator&) const { return true; }
  bool operator!=(const HugePageAllocator&) const { return false; }
};

template <class T>
using Table = std::vector<T, HugePageAllocator<T>>;

}  // namespace arena
