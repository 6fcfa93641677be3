// Calls the PyTorch entry points as a CUDA build of PyTorch does, on top of a CPU build.
//
// Each is held in a std::function of the type that CUDAPluggableAllocator.h declares; a test
// compares the spellings. While shadowing, every CPU tensor also allocates through them, so that
// their exceptions cross real PyTorch code on the way to Python.
#include <c10/core/CPUAllocator.h>

#include <cstdlib>
#include <functional>
#include <string>

using cudaStream_t = struct CUstream_st*;
namespace c10::cuda {
using c10::MempoolId_t;
}

namespace {

std::function<void*(size_t, int, cudaStream_t)> alloc_fn_;
std::function<void(void*, size_t, int, cudaStream_t)> free_fn_;
std::function<void()> reset_fn_;
std::function<void(void* ptr, cudaStream_t stream)> record_stream_fn_;
std::function<void(int, c10::cuda::MempoolId_t, std::function<bool(cudaStream_t)>)>
    begin_allocate_to_pool_fn_;
std::function<void(int, c10::cuda::MempoolId_t)> end_allocate_to_pool_fn_;
std::function<void(int, c10::cuda::MempoolId_t)> relase_pool_fn_;

template <class Signature>
void assign(std::function<Signature>& function, void* address) {
  function = reinterpret_cast<Signature*>(address);
}

struct Shadowed {
  void *host, *device;
  size_t size;
};

struct ShadowingAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* device = alloc_fn_(size, 0, nullptr);
    auto* both = new Shadowed{std::aligned_alloc(64, (size + 64) / 64 * 64), device, size};
    return {both->host, both, release, c10::Device(c10::DeviceType::CPU)};
  }
  static void release(void* context) {
    auto* both = static_cast<Shadowed*>(context);
    free_fn_(both->device, both->size, 0, nullptr);
    std::free(both->host);
    delete both;
  }
  void copy_data(void* target, const void* source, size_t count) const override {
    default_copy_data(target, source, count);
  }
} shadowing;

thread_local std::string failure;

}  // namespace

extern "C" {

void set_alloc_fn(void* address) { assign(alloc_fn_, address); }
void set_free_fn(void* address) { assign(free_fn_, address); }
void set_reset_fn(void* address) { assign(reset_fn_, address); }
void set_record_stream_fn(void* address) { assign(record_stream_fn_, address); }
void set_begin_allocate_to_pool(void* address) { assign(begin_allocate_to_pool_fn_, address); }
void set_end_allocate_to_pool_fn(void* address) { assign(end_allocate_to_pool_fn_, address); }
void set_release_pool(void* address) { assign(relase_pool_fn_, address); }

// Returns null, or what was thrown.
const char* call_alloc(void** address, size_t size, int device, cudaStream_t stream) {
  try {
    *address = alloc_fn_(size, device, stream);
    return nullptr;
  } catch (const c10::OutOfMemoryError& error) {
    failure = "OutOfMemoryError: " + error.msg();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  return failure.c_str();
}

void call_free(void* address, size_t size, cudaStream_t stream) {
  free_fn_(address, size, 0, stream);
}
void call_record_stream(void* address, cudaStream_t stream) { record_stream_fn_(address, stream); }
void call_empty_cache() { reset_fn_(); }
void call_begin_pool(size_t pool) {
  begin_allocate_to_pool_fn_(0, {7, pool}, [](cudaStream_t) { return true; });
}
void call_end_pool(size_t pool) { end_allocate_to_pool_fn_(0, {7, pool}); }
void call_release_pool(size_t pool) { relase_pool_fn_(0, {7, pool}); }

// For threads that run no Python.
void* allocate_once(void*) { return alloc_fn_(1024, 0, nullptr); }
void* churn(void*) {
  for (int round = 0; round < 100; ++round) {
    void* address = allocate_once(nullptr);
    record_stream_fn_(address, nullptr);
    free_fn_(address, 1024, 0, nullptr);
  }
  return nullptr;
}

void shadow_cpu_tensors(size_t on) {
  c10::SetCPUAllocator(on ? &shadowing : c10::GetDefaultCPUAllocator(), 1);
}

}  // extern "C"
