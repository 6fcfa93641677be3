// A CUDA device, driven through function pointers so that nothing links against the driver.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <vector>

#include "devices/device.h"
#include "span_batch.h"

namespace arena {

// The entry points used, with the signatures that cuGetProcAddress gives for CUDA 12.0.
#define ARENA_CUDA_CALLS(X)                                                                    \
  X(cuCtxGetCurrent, u64*)                                                                     \
  X(cuCtxPushCurrent, u64)                                                                     \
  X(cuCtxPopCurrent, u64*)                                                                     \
  X(cuCtxSynchronize, void)                                                                    \
  X(cuDeviceGetCount, int*)                                                                    \
  X(cuDeviceGet, int*, int)                                                                    \
  X(cuDevicePrimaryCtxGetState, int, unsigned*, int*)                                          \
  X(cuDevicePrimaryCtxRetain, u64*, int)                                                       \
  X(cuStreamGetCtx, Stream, u64*)                                                              \
  X(cuStreamGetFlags, Stream, unsigned*)                                                       \
  X(cuStreamQuery, Stream)                                                                     \
  X(cuThreadExchangeStreamCaptureMode, int*)                                                   \
  X(cuStreamGetCaptureInfo, Stream, int*, u64*, void*, void*, void*)                           \
  X(cuStreamWaitEvent, Stream, u64, unsigned)                                                  \
  X(cuEventCreate, u64*, unsigned)                                                             \
  X(cuEventRecord, u64, Stream)                                                                \
  X(cuEventQuery, u64)                                                                         \
  X(cuEventSynchronize, u64)                                                                   \
  X(cuEventDestroy, u64)                                                                       \
  X(cuMemsetD32Async, u64, unsigned, std::size_t, Stream)                                      \
  X(cuMemcpyHtoDAsync, u64, const void*, std::size_t, Stream)                                  \
  X(cuLaunchKernel, u64, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    Stream, void**, void**)

struct CudaSetup {
  u64 context;
  u32 word;
  u64 fill_kernel, check_kernel;  // 0 where the kernels could not be loaded
  Span staging;                   // pinned host memory that holds the word, for the last fallback
  Span results;                   // pinned host memory for check results
};

class CudaDevice final : public Device {
 public:
  CudaDevice(const std::function<u64(const char*)>& resolve, const CudaSetup& setup);

  void fill(Span span, u32 pattern, Stream stream) override;
  void check(Span span, u32 pattern, Stream stream, u64* result) override;
  void flush() override;
  u64* results() override { return reinterpret_cast<u64*>(setup_.results.begin); }
  u64 result_count() const override { return setup_.results.size() / sizeof(u64); }
  u64 capture_of(Stream stream) override;
  bool follows(Stream stream, Stream other) override;
  std::vector<Stream> peer_default_streams() override;
  Fence mark(Stream stream) override;
  bool passed(Fence fence) override;
  void order(Stream waiter, Fence fence, bool captured) override;
  void release(Fence fence) override;
  void await(Fence fence) override;
  void await_all() override;
  int take_error() override;
  void close() override;

 private:
  class Bound;

  struct Batch {
    SpanBatch spans{};
    Stream stream = 0;
    bool accepts(u32 pattern, Stream other) const {
      return !spans.count ||
             (stream == other && spans.word == pattern && spans.count < kSpansPerLaunch);
    }
    void append(Span span, u32 pattern, Stream on);
  };

  bool launch(u64 kernel, Batch& batch, u64* results);
  void send_checks();
  void send_fills();
  bool succeeded(int status);

#define ARENA_POINTER(name, ...) int (*name)(__VA_ARGS__);
  ARENA_CUDA_CALLS(ARENA_POINTER)
#undef ARENA_POINTER

  const CudaSetup setup_;
  Batch fills_, checks_;
  u64* first_result_ = nullptr;
  std::map<u64, u64> event_contexts_;             // of every event
  std::map<u64, std::vector<u64>> spare_events_;  // by context
  std::vector<u64> primary_contexts_;             // by GPU; 0 until the process uses it
  u64 graph_event_ = 0;  // the event that a graph was last made to wait for
  int error_ = 0;
};

}  // namespace arena
