// What the two ways into PyTorch's CUDA memory share: torch.cpp replaces its allocator, and
// torch_watch.cpp watches it.
#pragma once

#include <cxxabi.h>

#include "hook.h"

struct CUstream_st;

namespace arena {

using PoolId = std::pair<unsigned long long, unsigned long long>;
using DeviceIndex = std::int8_t;

constexpr int kMaxDevices = 128;

inline int checked_device(int device) {
  if (device < 0 || device >= kMaxDevices) throw nanobind::value_error("there is no such GPU");
  return device;
}

inline Stream handle_of(CUstream_st* stream) {
  constexpr Stream kLegacyStream = 1, kPerThreadStream = 2;
  const Stream handle = reinterpret_cast<Stream>(stream);
  return handle <= kPerThreadStream ? kLegacyStream : handle;
}

// Throws c10::OutOfMemoryError without linking to PyTorch. Its symbols are null if they are
// missing.
struct TorchErrors {
  struct SourceLocation {
    const char *function, *file;
    u32 line;
  };

  void (*construct_error)(void* error, SourceLocation, std::string message);
  std::type_info* error_type;

  [[noreturn]] void raise(const Refusal& refusal) const {
    constexpr size_t kErrorBytes = 1024;  // several times the size of c10::OutOfMemoryError
    if (!refusal.out_of_memory) throw std::runtime_error("arena-broker: " + refusal.message);
    // Libraries that look for a batch size that fits match these first words.
    const std::string message = "CUDA out of memory. arena-broker: " + refusal.message;
    if (!construct_error) throw std::runtime_error(message);
    void* error = abi::__cxa_allocate_exception(kErrorBytes);
    construct_error(error, {__func__, __FILE__, __LINE__}, message);
    abi::__cxa_throw(error, error_type,
                     [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
  }
};

}  // namespace arena
