#include "devices/cuda.h"

#include <algorithm>
#include <utility>

namespace arena {
namespace {

// From cuda.h.
constexpr int kInvalidContext = 201, kNotReady = 600, kCaptureImplicit = 906;
constexpr int kCaptureModeRelaxed = 2;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventDisableTiming = 2, kEventWaitExternal = 1;

constexpr unsigned kMaxGrid = 1 << 16;
constexpr u64 kBlockAlignment = 512;  // as PyTorch's allocator and CuPy's pool give

// With this bit set, a stream is the default stream of the context in its other bits.
constexpr Stream kDefaultOf = u64{1} << 63;

}  // namespace

// Gives the calling thread a context and relaxed capture mode. A free may run on a thread that has
// no context, or in the middle of another library's capture.
class CudaDevice::Bound {
 public:
  explicit Bound(const CudaDevice& device) : Bound(device, device.setup_.context) {}
  Bound(const CudaDevice& device, u64 context) : device_(device) {
    u64 current = 0;
    device.cuCtxGetCurrent(&current);
    pushed_ = current != context && !device.cuCtxPushCurrent(context);
    device.cuThreadExchangeStreamCaptureMode(&mode_);
  }
  ~Bound() {
    device_.cuThreadExchangeStreamCaptureMode(&mode_);
    u64 popped;
    if (pushed_) device_.cuCtxPopCurrent(&popped);
  }

 private:
  const CudaDevice& device_;
  int mode_ = kCaptureModeRelaxed;
  bool pushed_;
};

CudaDevice::CudaDevice(const std::function<u64(const char*)>& resolve, const CudaSetup& setup)
    : Device(true, setup.word, kBlockAlignment), setup_(setup) {
#define ARENA_RESOLVE(name, ...) name = reinterpret_cast<decltype(name)>(resolve(#name));
  ARENA_CUDA_CALLS(ARENA_RESOLVE)
#undef ARENA_RESOLVE
}

bool CudaDevice::succeeded(int status) {
  if (!error_) error_ = status;
  return !status;
}

int CudaDevice::take_error() { return std::exchange(error_, 0); }

void CudaDevice::Batch::append(Span span, u32 pattern, Stream on) {
  const unsigned index = spans.count++;
  const u64 tiles = (span.end - (span.begin & ~u64{15}) + kTileBytes - 1) / kTileBytes;
  spans.begin[index] = span.begin;
  spans.end[index] = span.end;
  spans.tiles_through[index] =
      (index ? spans.tiles_through[index - 1] : 0) + static_cast<unsigned>(tiles);
  spans.word = pattern;
  stream = on;
}

void CudaDevice::fill(Span span, u32 pattern, Stream stream) {
  if (!fills_.accepts(pattern, stream)) flush();
  fills_.append(span, pattern, stream);
}

void CudaDevice::check(Span span, u32 pattern, Stream stream, u64* result) {
  if (!checks_.accepts(pattern, stream) || result != first_result_ + checks_.spans.count)
    send_checks();
  if (!checks_.spans.count) first_result_ = result;
  checks_.append(span, pattern, stream);
}

void CudaDevice::flush() {
  send_checks();
  send_fills();
}

bool CudaDevice::launch(u64 kernel, Batch& batch, u64* results) {
  void* parameters[] = {&batch.spans, &results};
  const unsigned grid = std::min(batch.spans.tiles_through[batch.spans.count - 1], kMaxGrid);
  return succeeded(cuLaunchKernel(kernel, grid, 1, 1, kThreadsPerBlock, 1, 1, 0, batch.stream,
                                  parameters, nullptr));
}

void CudaDevice::send_checks() {
  if (!checks_.spans.count) return;
  const Bound bound(*this);
  launch(setup_.check_kernel, checks_, first_result_);
  checks_.spans.count = 0;
}

void CudaDevice::send_fills() {
  SpanBatch& spans = fills_.spans;
  if (!spans.count) return;
  const Bound bound(*this);
  const auto set = [&](unsigned i) {
    const u64 words = (spans.end[i] - spans.begin[i]) / 4;
    return !cuMemsetD32Async(spans.begin[i], spans.word, words, fills_.stream);
  };
  const auto copy = [&](unsigned i) {
    const void* source = reinterpret_cast<const void*>(setup_.staging.begin);
    for (u64 at = spans.begin[i]; at < spans.end[i]; at += setup_.staging.size()) {
      const u64 bytes = std::min<u64>(spans.end[i] - at, setup_.staging.size());
      if (!succeeded(cuMemcpyHtoDAsync(at, source, bytes, fills_.stream))) return;
    }
  };
  if (!setup_.fill_kernel) {  // debug mode needs the kernels, so these are whole words of poison
    for (unsigned i = 0; i < spans.count; ++i) {
      if (!set(i)) copy(i);
    }
  } else if (spans.count > 1 || spans.begin[0] % 4 || !set(0)) {
    launch(setup_.fill_kernel, fills_, nullptr);
  }
  spans.count = 0;
}

u64 CudaDevice::capture_of(Stream stream) {
  if (stream & kDefaultOf) return 0;  // it cannot capture
  int capturing = 0;
  u64 id = 0;
  const auto ask = [&] {
    return cuStreamGetCaptureInfo(stream, &capturing, &id, nullptr, nullptr, nullptr);
  };
  u64 current = setup_.context;
  if (stream == kDefaultStream) cuCtxGetCurrent(&current);  // that handle means the current one's
  int status = current == setup_.context ? ask() : kInvalidContext;
  if (status == kInvalidContext) {
    const Bound bound(*this);
    status = ask();
  }
  // The legacy stream may not be used while a blocking stream captures, which is as good as
  // capturing. Neither that nor an invalidated capture comes with a number.
  if (status == kCaptureImplicit) return ~u64{0};
  if (!succeeded(status) || !capturing) return 0;
  return id ? id : ~u64{0};
}

bool CudaDevice::follows(Stream stream, Stream other) {
  const Bound bound(*this);
  if (stream == kDefaultStream || other == kDefaultStream) {
    unsigned flags = kStreamNonBlocking;
    cuStreamGetFlags(stream == kDefaultStream ? other : stream, &flags);
    if (!(flags & kStreamNonBlocking)) return true;  // CUDA orders such a pair by itself
  }
  const int status = cuStreamQuery(other);
  return status != kNotReady && succeeded(status);
}

std::vector<Stream> CudaDevice::peer_default_streams() {
  if (int count = 0; primary_contexts_.empty() && succeeded(cuDeviceGetCount(&count))) {
    primary_contexts_.resize(count);
  }
  std::vector<Stream> streams;
  for (size_t ordinal = 0; ordinal < primary_contexts_.size(); ++ordinal) {
    u64& context = primary_contexts_[ordinal];
    int gpu = 0, active = 0;
    unsigned flags = 0;
    if (!context && !cuDeviceGet(&gpu, static_cast<int>(ordinal)) &&
        !cuDevicePrimaryCtxGetState(gpu, &flags, &active) && active) {
      cuDevicePrimaryCtxRetain(&context, gpu);
    }
    if (context && context != setup_.context) streams.push_back(kDefaultOf | context);
  }
  return streams;
}

// An event can be recorded only in its own context, and the stream may be another GPU's.
Fence CudaDevice::mark(Stream stream) {
  flush();
  u64 context = setup_.context, event = 0;
  if (stream & kDefaultOf) {
    context = stream & ~kDefaultOf;
  } else {
    const Bound bound(*this);
    succeeded(cuStreamGetCtx(stream, &context));
  }
  const Bound bound(*this, context);
  if (std::vector<u64>& spare = spare_events_[context]; !spare.empty()) {
    event = spare.back();
    spare.pop_back();
  } else if (succeeded(cuEventCreate(&event, kEventDisableTiming))) {
    event_contexts_[event] = context;
  }
  succeeded(cuEventRecord(event, stream & kDefaultOf ? kDefaultStream : stream));
  return {stream, event};
}

bool CudaDevice::passed(Fence fence) {
  const Bound bound(*this);
  const int status = cuEventQuery(fence.token);
  return status != kNotReady && succeeded(status);
}

void CudaDevice::order(Stream waiter, Fence fence, bool captured) {
  const Bound bound(*this);
  succeeded(cuStreamWaitEvent(waiter, fence.token, captured ? kEventWaitExternal : 0));
  if (captured) graph_event_ = fence.token;
}

void CudaDevice::release(Fence fence) {
  // Every replay of a graph waits for its event's latest record, so that one is never reused.
  if (!fence.token || fence.token == graph_event_) return;
  spare_events_[event_contexts_[fence.token]].push_back(fence.token);
}

void CudaDevice::await(Fence fence) {
  const Bound bound(*this);
  cuEventSynchronize(fence.token);  // a failure here is sticky, so the next call reports it
}

void CudaDevice::await_all() {
  const Bound bound(*this);
  cuCtxSynchronize();
}

void CudaDevice::close() {
  flush();
  const Bound bound(*this);
  for (const auto& [event, context] : std::exchange(event_contexts_, {})) cuEventDestroy(event);
  spare_events_.clear();
}

}  // namespace arena
