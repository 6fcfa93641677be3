// Stream capture and graphs.
#include <algorithm>
#include <utility>

#include "streams.h"

namespace standin {
namespace {

enum Mode { kGlobal, kThreadLocal, kRelaxed };
enum Status { kNone, kActive, kInvalidated };

thread_local int thread_mode = kGlobal;

auto& captures = immortal<std::map<u64, std::shared_ptr<Capture>>>();
auto& graphs = immortal<std::map<Handle, std::vector<Node>>>();

struct Executable {
  std::vector<Node> nodes;
  Mark last_launch = {};
};
auto& executables = immortal<std::map<Handle, Executable>>();

// Invalidates every capture that the current call conflicts with.
template <class Predicate>
void refuse_if_any(Predicate conflicts, int code, const char* why) {
  bool any = false;
  for (const auto& [id, capture] : captures) {
    if (conflicts(*capture)) any = capture->invalidated = true;
  }
  if (any) refuse(code, why);
}

bool has_blocking_stream(const Capture& capture, int device) {
  return std::any_of(capture.streams.begin(), capture.streams.end(), [&](const StreamPtr& stream) {
    return stream->device == device && stream->blocking();
  });
}

void detach_streams(Capture& capture) {
  for (const StreamPtr& stream : std::exchange(capture.streams, {})) {
    stream->capture = nullptr;
    stream->clock.clear();
  }
  capture.active = false;
}

void begin(Handle handle, int mode) {
  const StreamPtr stream = find_stream(handle);
  require(mode >= kGlobal && mode <= kRelaxed, "unknown mode");
  require(!stream->legacy, "the legacy stream cannot capture", kCaptureUnsupported);
  require(!stream->capture, "the stream is already capturing", kIllegalState);
  static u64 last_id = 0;
  auto capture = std::make_shared<Capture>();
  capture->id = ++last_id;
  capture->mode = mode;
  capture->thread = std::this_thread::get_id();
  capture->streams = {stream};
  captures[capture->id] = stream->capture = capture;
}

void end(Handle handle, Handle* graph) {
  const StreamPtr stream = find_stream(handle);
  const std::shared_ptr<Capture> capture = stream->capture;
  if (graph) *graph = 0;
  require(capture != nullptr, "the stream is not capturing", kIllegalState);
  if (capture->streams.front() != stream) {
    invalidate(*capture, kCaptureUnmatched, "the capture began in another stream");
  }
  const bool right_thread =
      capture->mode == kRelaxed || capture->thread == std::this_thread::get_id();
  const bool joined = stream->clock == capture->clock;
  std::vector<Node> nodes = std::exchange(capture->nodes, {});
  detach_streams(*capture);
  captures.erase(capture->id);
  require(right_thread, "the capture began in another thread", kCaptureWrongThread);
  if (capture->invalidated) fail(kCaptureInvalidated);
  require(joined, "forked work was not joined", kCaptureUnjoined);
  if (graph) graphs[*graph = new_handle()] = std::move(nodes);
}

void info(Handle handle, int* status, u64* id) {
  const StreamPtr stream = find_stream(handle);
  // Asking about the legacy stream is harmless: it invalidates nothing.
  for (const auto& entry : captures) {
    if (stream->legacy && has_blocking_stream(*entry.second, stream->device)) {
      fail(kCaptureImplicit);
    }
  }
  const Capture* capture = stream->capture.get();
  out(status) = !capture ? kNone : capture->invalidated ? kInvalidated : kActive;
  if (id && *status == kActive) *id = capture->id;
}

void is_capturing(Handle handle, int* status) { info(handle, status, nullptr); }

// A graph under construction cannot be inspected, so it is null and has no dependencies.
void info_v3(Handle handle, int* status, u64* id, Handle* graph, void** dependencies, void** edges,
             std::size_t* count) {
  info(handle, status, id);
  if (graph) *graph = 0;
  if (dependencies) *dependencies = nullptr;
  if (edges) *edges = nullptr;
  if (count) *count = 0;
}

void info_v2(Handle handle, int* status, u64* id, Handle* graph, void** dependencies,
             std::size_t* count) {
  info_v3(handle, status, id, graph, dependencies, nullptr, count);
}

void exchange_mode(int* mode) {
  require(out(mode) >= kGlobal && *mode <= kRelaxed, "unknown mode");
  std::swap(*mode, thread_mode);
}

std::vector<Node>& find_graph(Handle graph) {
  return lookup(graphs, graph, "not a live graph", kInvalidValue);
}

Executable& find_executable(Handle executable) {
  return lookup(executables, executable, "not a live executable graph", kInvalidValue);
}

void instantiate(Handle* executable, Handle graph, u64) {
  Handle& result = out(executable);
  Executable instance = {find_graph(graph)};
  executables[result = new_handle()] = std::move(instance);
}

// Launches of one executable are ordered behind each other, whatever their streams.
void launch(Handle handle, Handle stream_handle) {
  Executable& executable = find_executable(handle);
  const StreamPtr stream = use_stream(stream_handle);
  if (stream->capture) invalidate(*stream->capture, kCaptureUnsupported, "the stream is capturing");
  enqueue(stream, {Operation::kMarker, {}, {executable.last_launch}});
  for (const Node& node : executable.nodes) node(stream);
  executable.last_launch = enqueue(stream, {Operation::kMarker});
}

void destroy_graph(Handle graph) {
  find_graph(graph);
  graphs.erase(graph);
}

void destroy_executable(Handle executable) {
  find_executable(executable);
  executables.erase(executable);
}

}  // namespace

void invalidate(Capture& capture, int code, const char* why) {
  capture.invalidated = true;
  refuse(code, why);
}

void add_node(Stream& stream, Node node) {
  stream.capture->nodes.push_back(std::move(node));
  stream.clock[&stream] = ++stream.capture->clock[&stream];
}

void join_capture(const StreamPtr& stream, const Event& event) {
  Capture& capture = *event.capture;
  if (!capture.active) {
    const char* why = "the event belongs to a capture that has ended";
    if (stream->capture) invalidate(*stream->capture, kCaptureIsolation, why);
    refuse(kCapturedEvent, why);
  }
  if (capture.invalidated) fail(kCaptureInvalidated);
  if (stream->legacy) invalidate(capture, kCaptureImplicit, "the legacy stream cannot capture");
  if (!stream->capture) {
    stream->capture = event.capture;
    capture.streams.push_back(stream);
  } else if (stream->capture != event.capture) {
    stream->capture->invalidated = true;
    invalidate(capture, kCaptureMerge, "the event belongs to another capture");
  }
  for (const auto& [other, count] : event.clock) {
    stream->clock[other] = std::max(stream->clock[other], count);
  }
}

void check_unsafe_call() {
  if (thread_mode == kRelaxed) return;
  refuse_if_any(
      [](const Capture& capture) {
        if (capture.thread == std::this_thread::get_id()) return capture.mode != kRelaxed;
        return capture.mode == kGlobal && thread_mode == kGlobal;
      },
      kCaptureUnsupported, "a potentially unsafe call during a capture");
}

void check_legacy_use(int device) {
  refuse_if_any([&](const Capture& capture) { return has_blocking_stream(capture, device); },
                kCaptureImplicit, "use of the legacy stream while a blocking stream captures");
}

void check_no_capture(int device) {
  refuse_if_any([&](const Capture& capture) { return capture.streams.front()->device == device; },
                kCaptureUnsupported, "a stream of the context is capturing");
}

void abandon_captures(int device) {
  erase_where(captures, [&](const std::shared_ptr<Capture>& capture) {
    if (capture->streams.front()->device == device) detach_streams(*capture);
    return !capture->active;
  });
}

void count_graphs(Census& census) { census["graphs"] = graphs.size() + executables.size(); }

void define_capture() {
  define<begin>("cuStreamBeginCapture", kContext);
  define<end>("cuStreamEndCapture", kContext);
  define<is_capturing>("cuStreamIsCapturing", kHealthy);
  define<info>("cuStreamGetCaptureInfo", kHealthy);
  define<info_v2>("cuStreamGetCaptureInfo", kHealthy, nullptr, 11030);
  define<info_v3>("cuStreamGetCaptureInfo", kHealthy, nullptr, 12030);
  define<exchange_mode>("cuThreadExchangeStreamCaptureMode", kInit);
  define<instantiate>("cuGraphInstantiateWithFlags", kContext);
  define<launch>("cuGraphLaunch", kContext);
  define<destroy_graph>("cuGraphDestroy", kHealthy);
  define<destroy_executable>("cuGraphExecDestroy", kHealthy);
}

}  // namespace standin
