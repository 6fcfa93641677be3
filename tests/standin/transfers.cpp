// Copies and memsets. Which of them block follows CUDA's "API synchronization behavior".
#include <algorithm>
#include <cstring>

#include "streams.h"

namespace standin {
namespace {

// What the name of a call says about one of its pointers.
enum Side { kHost, kDevice, kEither };

char* bytes_at(u64 address) { return reinterpret_cast<char*>(address); }

Place classify(u64 address, Side side) {
  require(address, "null pointer");
  const Place place = place_of(address);
  if (side == kHost) require(place != Place::kDevice, "device or freed memory used as host memory");
  if (side == kDevice) require(place != Place::kPageable, "pageable memory given as device memory");
  return place;
}

void copy_now(u64 to, int writer, u64 from, int reader, u64 size) {
  Window source(reader, Window::kCopy), target(writer, Window::kCopy);
  if (place_of(from) != Place::kPageable) source.open(from, size, /*write=*/false);
  if (place_of(to) != Place::kPageable) target.open(to, size, /*write=*/true);
  std::memmove(bytes_at(to), bytes_at(from), size);
}

// Between two devices, the stream's device does the copy, so mapped memory must be open to it.
// A copy within one device, or to or from the host, is done by the device that has the memory.
void copy_by(int device, u64 to, u64 from, u64 size) {
  const int source = owner_of(from, owner_of(to, device)), target = owner_of(to, source);
  const int copier = source == target ? source : device;
  copy_now(to, copier, from, copier, size);
}

// Naming both contexts lets the driver copy through the host, so no peer access is needed.
void copy_between(u64 to, Handle to_context, u64 from, Handle from_context, std::size_t size,
                  Handle handle) {
  const StreamPtr stream = use_stream(handle);
  const int writer = device_of(to_context), reader = device_of(from_context);
  if (!size) return;
  classify(to, kDevice);
  classify(from, kDevice);
  submit(stream, {Operation::kDeviceWork, [=] { copy_now(to, writer, from, reader, size); }});
}

void copy(u64 to, Side to_side, u64 from, Side from_side, u64 size, Handle handle, bool async) {
  const StreamPtr stream = use_stream(handle);
  if (!size) return;
  const Place target = classify(to, to_side), source = classify(from, from_side);
  const int device = stream->device;
  const Operation direct = {Operation::kDeviceWork, [=] { copy_by(device, to, from, size); }};
  if (stream->capture) {
    if (!async) invalidate(*stream->capture, kCaptureUnsupported, "a blocking copy in a capture");
    return submit(stream, direct);
  }
  if (source == Place::kPageable && target == Place::kDevice) {
    // Even the blocking form returns once the source is staged, before the data has arrived.
    if (!async) wait_for_stream(stream);
    const auto staged = std::make_shared<std::string>(bytes_at(from), size);
    submit(stream, {Operation::kDeviceWork,
                    [=] { copy_by(device, to, reinterpret_cast<u64>(staged->data()), size); }});
    return;
  }
  submit(stream, direct);
  const bool host_only = source != Place::kDevice && target != Place::kDevice;
  const bool device_only = source == Place::kDevice && target == Place::kDevice;
  if (target == Place::kPageable || host_only || (!async && !device_only)) wait_for_stream(stream);
}

template <Side To, Side From>
void copy_blocking(u64 to, u64 from, std::size_t size) {
  copy(to, To, from, From, size, 0, /*async=*/false);
}

template <Side To, Side From>
void copy_async(u64 to, u64 from, std::size_t size, Handle stream) {
  copy(to, To, from, From, size, stream, /*async=*/true);
}

template <class Word>
void set_async(u64 address, Word value, std::size_t count, Handle handle) {
  const StreamPtr stream = use_stream(handle);
  if (!count) return;
  classify(address, kDevice);
  require(address % sizeof(Word) == 0, "the address is not aligned to the element size");
  require(count <= SIZE_MAX / sizeof(Word), "the size overflows");
  submit(stream, {Operation::kDeviceWork, [=, device = stream->device] {
                    Window window(device);
                    window.open(address, count * sizeof(Word), /*write=*/true);
                    std::fill_n(reinterpret_cast<Word*>(address), count, value);
                  }});
}

// Despite its name this form blocks only when the target is pinned host memory.
template <class Word>
void set(u64 address, Word value, std::size_t count) {
  set_async(address, value, count, 0);
  const StreamPtr stream = find_stream(0);
  if (count && !stream->capture && place_of(address) == Place::kPinned) wait_for_stream(stream);
}

}  // namespace

void define_transfers() {
  define<copy_blocking<kEither, kEither>>("cuMemcpy", kContext | kUnsafe);
  define<copy_blocking<kDevice, kHost>>("cuMemcpyHtoD", kContext | kUnsafe);
  define<copy_blocking<kHost, kDevice>>("cuMemcpyDtoH", kContext | kUnsafe);
  define<copy_blocking<kDevice, kDevice>>("cuMemcpyDtoD", kContext | kUnsafe);
  define<copy_async<kEither, kEither>>("cuMemcpyAsync", kContext);
  define<copy_async<kDevice, kHost>>("cuMemcpyHtoDAsync", kContext);
  define<copy_async<kHost, kDevice>>("cuMemcpyDtoHAsync", kContext);
  define<copy_async<kDevice, kDevice>>("cuMemcpyDtoDAsync", kContext);
  define<copy_between>("cuMemcpyPeerAsync", kContext);
  define<set<std::uint8_t>>("cuMemsetD8", kContext, "memset");
  define<set<std::uint16_t>>("cuMemsetD16", kContext, "memset");
  define<set<std::uint32_t>>("cuMemsetD32", kContext, "memset");
  define<set_async<std::uint8_t>>("cuMemsetD8Async", kContext, "memset");
  define<set_async<std::uint16_t>>("cuMemsetD16Async", kContext, "memset");
  define<set_async<std::uint32_t>>("cuMemsetD32Async", kContext, "memset");
}

}  // namespace standin
