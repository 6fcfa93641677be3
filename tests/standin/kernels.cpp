// Modules and launches. Every module holds the project's kernels, compiled here for the CPU.
//
// Threads run one after another, which is right for kernels with no barriers or shared memory.
// A kernel of any other name takes its place in the stream and computes nothing.
#include <algorithm>
#include <cstring>

#include "streams.h"

namespace {

struct Index {
  unsigned x, y, z;
};
// Only the holder of the driver's mutex runs a kernel.
Index gridDim, blockDim, blockIdx, threadIdx;

unsigned long long atomicMin(unsigned long long* cell, unsigned long long value) {
  const unsigned long long before = *cell;
  *cell = std::min(before, value);
  return before;
}

}  // namespace

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)

#include "spans.cu"

namespace standin {
namespace {

enum Kernel : Handle { kFill = 1, kCheck = 2, kForeign = 3 };

// A function's handle is its module's plus its Kernel number. Values are device ordinals.
auto& modules = immortal<std::map<Handle, int>>();

template <class Body>
void for_each_index(Index& index, Index extent, Body body) {
  for (unsigned z = 0; z < extent.z; ++z) {
    for (unsigned y = 0; y < extent.y; ++y) {
      for (unsigned x = 0; x < extent.x; ++x) {
        index = {x, y, z};
        body();
      }
    }
  }
}

bool holds_pattern(u64 begin, u64 end, unsigned word) {
  for (u64 at = begin; at < end; ++at) {
    const auto expected = static_cast<unsigned char>(word >> (at % 4 * 8));
    if (*reinterpret_cast<const unsigned char*>(at) != expected) return false;
  }
  return true;
}

// Checks ahead of time every address the kernel can touch, so that a fault is not a crash.
void open_spans(Window& window, Kernel kernel, const SpanBatch& batch) {
  require(batch.count >= 1 && batch.count <= kSpansPerLaunch, "span count out of range",
          kIllegalAddress);
  for (unsigned i = 0; i < batch.count; ++i) {
    const u64 from = batch.begin[i] & ~15ull;
    if (from >= batch.end[i]) continue;
    const u64 to = (batch.end[i] + 15) & ~15ull;
    if (to != batch.end[i]) {
      note_violation("a span breaks the kernel's 16-byte alignment rule");
    }
    window.open(from, to - from, kernel == kFill);
    // The check writes only where it finds a change.
    if (!window.writable(from, to - from) && !holds_pattern(batch.begin[i], to, batch.word)) {
      window.open(from, to - from, /*write=*/true);
    }
  }
}

// Flattening keeps the 4 KB argument from being copied once per thread.
__attribute__((flatten)) void run(Kernel kernel, int device, Index grid, Index block,
                                  const SpanBatch batch, u64* first_changed) {
  Window window(device);
  open_spans(window, kernel, batch);
  gridDim = grid;
  blockDim = block;
  const auto for_each_thread = [&](auto body) {
    for_each_index(blockIdx, grid, [&] { for_each_index(threadIdx, block, body); });
  };
  if (kernel == kFill) return for_each_thread([&] { fill_spans(batch); });
  window.open(reinterpret_cast<u64>(first_changed), batch.count * sizeof(u64), /*write=*/true);
  for_each_thread([&] { check_spans(batch, first_changed); });
}

void load(Handle* module, const void* image) {
  Handle& result = out(module);
  require(image, "null image");
  modules[result = new_handle()] = current_device();
}

void load_file(Handle* module, const char* path) { load(module, path); }

void load_with_options(Handle* module, const void* image, unsigned, void*, void*) {
  load(module, image);
}

void unload(Handle module) {
  lookup(modules, module, "not a live module");
  modules.erase(module);
}

void get_function(Handle* function, Handle module, const char* name) {
  lookup(modules, module, "not a live module");
  require(name, "null name");
  const bool fill = std::strcmp(name, "fill_spans") == 0;
  const bool check = std::strcmp(name, "check_spans") == 0;
  out(function) = module + (fill ? kFill : check ? kCheck : kForeign);
}

void get_attribute(int* value, int attribute, Handle) {
  out(value) = attribute == 0 ? 1024 : 0;  // MAX_THREADS_PER_BLOCK
}

void set_attribute(Handle, int, int) {}
void set_cache_preference(Handle, int) {}
void occupancy(int* blocks, Handle, int, std::size_t) { out(blocks) = 2; }

void launch_foreign(Handle stream) { submit(use_stream(stream), {Operation::kDeviceWork}); }

struct LaunchConfiguration {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
};

void launch_configured(const LaunchConfiguration* configuration, Handle function, void**, void**) {
  require(function % 16 == kForeign, "the project's kernels need cuLaunchKernel", kNotSupported);
  launch_foreign(out(configuration).stream);
}

void launch(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
            unsigned block_y, unsigned block_z, unsigned shared_bytes, Handle stream_handle,
            void** parameters, void** extra) {
  const auto kernel = static_cast<Kernel>(function % 16);
  const int device = lookup(modules, function - kernel, "not a function of a live module");
  const StreamPtr stream = use_stream(stream_handle);
  require(kernel >= kFill && kernel <= kForeign, "not a function", kInvalidHandle);
  require(device == stream->device, "the function belongs to another context", kInvalidHandle);
  require(grid_x - 1 < 0x7fffffff && grid_y - 1 < 65535 && grid_z - 1 < 65535, "bad grid size");
  require(block_x - 1 < 1024 && block_y - 1 < 1024 && block_z - 1 < 64 &&
              block_x * block_y * block_z <= 1024,
          "bad block size");
  if (kernel == kForeign) return launch_foreign(stream_handle);
  require(shared_bytes <= 48 << 10, "too much shared memory");
  require(!extra, "the stand-in takes kernelParams only", kNotSupported);
  require(parameters && parameters[0] && (kernel == kFill || parameters[1]), "missing parameters");
  SpanBatch batch;
  u64* first_changed = nullptr;
  std::memcpy(&batch, parameters[0], sizeof batch);
  if (kernel == kCheck) std::memcpy(&first_changed, parameters[1], sizeof first_changed);
  const Index grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
  submit(stream,
         {Operation::kDeviceWork, [=] { run(kernel, device, grid, block, batch, first_changed); }});
}

}  // namespace

void reset_modules(int device) {
  erase_where(modules, [&](int owner) { return owner == device; });
}

void count_modules(Census& census) { census["modules"] = modules.size(); }

void define_kernels() {
  define<load>("cuModuleLoadData", kContext | kUnsafe, "module");
  define<load_with_options>("cuModuleLoadDataEx", kContext | kUnsafe, "module");
  define<unload>("cuModuleUnload", kContext | kUnsafe);
  define<get_function>("cuModuleGetFunction", kContext);
  define<load_file>("cuModuleLoad", kContext | kUnsafe, "module");
  define<get_attribute>("cuFuncGetAttribute", kInit);
  define<set_attribute>("cuFuncSetAttribute", kInit);
  define<set_cache_preference>("cuFuncSetCacheConfig", kInit);
  define<occupancy>("cuOccupancyMaxActiveBlocksPerMultiprocessor", kInit);
  define<launch>("cuLaunchKernel", kContext);
  define<launch_configured>("cuLaunchKernelEx", kContext);
  define<launch_foreign>("cudaLaunchKernel", kContext);
}

}  // namespace standin
