// Allocates on a thread that has no Python, as an extension's intra-op thread does, and waits for
// it. Whether the GIL is held meanwhile depends on how ctypes loaded this library.
#include <c10/core/CPUAllocator.h>

#include <future>

// Null if the allocation was refused.
extern "C" void* allocate_on_a_thread(size_t size) {
  const auto allocate = [size] { return c10::GetCPUAllocator()->raw_allocate(size); };
  try {
    return std::async(std::launch::async, allocate).get();
  } catch (const std::exception&) {
    return nullptr;
  }
}

extern "C" void deallocate(void* pointer) { c10::GetCPUAllocator()->raw_deallocate(pointer); }
