// Streams and events, and the scheduler that holds their work back.
//
// Work runs on the thread that waits for it, as late as CUDA's ordering rules allow. A wait may
// give up the driver's mutex, so callers hold shared pointers and not references into tables.
#include "streams.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <random>
#include <set>
#include <utility>

namespace standin {
namespace {

using EventPtr = std::shared_ptr<Event>;

constexpr Handle kLegacy = 1, kPerThread = 2;
constexpr unsigned kDisableTiming = 2, kInterprocess = 4, kExternal = 1;
constexpr u64 kEverything = ~0ull;

auto& streams = immortal<std::map<Handle, StreamPtr>>();
auto& destroyed_streams = immortal<std::set<Handle>>();
auto& events = immortal<std::map<Handle, EventPtr>>();
// Keyed by device and thread number. Thread 0 stands for the legacy stream.
auto& default_streams = immortal<std::map<std::pair<int, Handle>, StreamPtr>>();
// Streams with queued work, destroyed ones included, in order of creation.
auto& busy = immortal<std::map<Handle, StreamPtr>>();
auto& host_function_returned = immortal<std::condition_variable_any>();

Mark end_of(const StreamPtr& stream) { return {stream, stream->finished + stream->queue.size()}; }

bool reached(const Mark& mark) { return !mark.stream || mark.stream->finished >= mark.count; }

void finish_first(Stream& stream) {
  if (stream.queue.front().kind != Operation::kMarker) --process().pending;
  stream.queue.pop_front();
  ++stream.finished;
  if (stream.queue.empty()) busy.erase(stream.id);
}

// A host function gets its own thread and runs without the mutex, as it may block or take the GIL.
void start_host_function(const StreamPtr& stream) {
  std::thread([stream, run = stream->queue.front().run] {
    this_thread().in_host_function = true;
    run();
    const std::lock_guard<std::mutex> guard(process().mutex);
    stream->in_host_function = false;
    finish_first(*stream);
    host_function_returned.notify_all();
  }).detach();
  stream->in_host_function = true;
}

void run_on_device(const Operation& operation) {
  const char* const caller = std::exchange(this_thread().call, operation.call);
  try {
    operation.run();
  } catch (const Failure& failure) {
    process().sticky = failure.code;
  }
  this_thread().call = caller;
}

// Runs up to `budget` pieces of work that the mark depends on, and never blocks. Dependencies
// point backwards in time, so the recursion is no deeper than the number of streams.
bool advance(const Mark& mark, u64& budget) {
  while (!reached(mark)) {
    Stream& stream = *mark.stream;
    if (stream.in_host_function) return false;
    const Operation& operation = stream.queue.front();
    bool ready = true;
    for (const Mark& dependency : operation.after) ready &= advance(dependency, budget);
    if (!ready) return false;
    if (operation.kind != Operation::kMarker) {
      if (!budget) return false;
      --budget;
    }
    if (operation.run && !process().sticky) {
      if (operation.kind == Operation::kHostFunction) {
        start_host_function(mark.stream);
        return false;
      }
      run_on_device(operation);
    }
    finish_first(stream);
  }
  return true;
}

bool advance_all(const std::vector<Mark>& marks, u64 budget) {
  bool done = true;
  for (const Mark& mark : marks) done &= advance(mark, budget);
  return done;
}

void complete(const std::vector<Mark>& marks) {
  while (!advance_all(marks, kEverything)) host_function_returned.wait(process().mutex);
}

void wait_for(const std::vector<Mark>& marks) {
  ++process().synchronizations;
  complete(marks);
  if (process().sticky) fail(process().sticky);
}

// The seed decides whether a query runs nothing, one piece of work or all of it. Stalls are
// bounded, so polling always ends.
u64 query_budget() {
  static auto& random = *new std::mt19937_64(settings().seed);
  static int stalls = 0;
  if (process().held) return 0;
  const u64 draw = random() % 4;
  if (draw == 0 || stalls == 7) {
    stalls = 0;
    return kEverything;
  }
  ++stalls;
  return draw == 1 ? 1 : 0;
}

void query(const std::vector<Mark>& marks) {
  const bool done = advance_all(marks, 0) || advance_all(marks, query_budget());
  if (process().sticky) fail(process().sticky);
  if (!done) fail(kNotReady);
}

// The legacy stream and the blocking streams of its context wait for each other.
std::vector<Mark> implicit_dependencies(const Stream& stream) {
  std::vector<Mark> marks;
  for (const auto& [id, other] : busy) {
    if (other->device != stream.device) continue;
    if ((stream.legacy && other->blocking()) || (stream.blocking() && other->legacy)) {
      marks.push_back(end_of(other));
    }
  }
  return marks;
}

std::vector<Mark> all_work_of(const StreamPtr& stream) {
  std::vector<Mark> marks;
  if (stream->legacy) marks = implicit_dependencies(*stream);
  marks.push_back(end_of(stream));
  return marks;
}

std::vector<Mark> all_work_on(int device) {
  std::vector<Mark> marks;
  for (const auto& [id, stream] : busy) {
    if (stream->device == device) marks.push_back(end_of(stream));
  }
  return marks;
}

// ---- Streams

StreamPtr new_stream(unsigned flags) {
  auto stream = std::make_shared<Stream>();
  stream->device = current_device();
  stream->flags = flags;
  return stream;
}

// With a driver, using a destroyed stream is undefined, so a program must not be able to recover.
StreamPtr created_stream(Handle handle) {
  if (destroyed_streams.count(handle)) {
    refuse(process().sticky = kIllegalAddress, "use of a destroyed stream");
  }
  return lookup(streams, handle, "not a live stream");
}

void stream_create(Handle* handle, unsigned flags) {
  Handle& result = out(handle);
  require(flags <= 1, "unknown flags");
  const StreamPtr stream = new_stream(flags);
  streams[result = stream->id] = stream;
}

void stream_create_with_priority(Handle* handle, unsigned flags, int) {
  stream_create(handle, flags);
}

// Queued work survives its stream.
void stream_destroy(Handle handle) {
  const StreamPtr stream = created_stream(handle);
  if (stream->capture) invalidate(*stream->capture, kCaptureUnsupported, "the stream is capturing");
  streams.erase(handle);
  destroyed_streams.insert(handle);
}

void stream_flags(Handle handle, unsigned* flags) { out(flags) = find_stream(handle)->flags; }
void stream_id(Handle handle, u64* id) { out(id) = find_stream(handle)->id; }
void stream_device(Handle handle, int* device) { out(device) = find_stream(handle)->device; }

void stream_context(Handle handle, Handle* context) {
  out(context) = context_of(find_stream(handle)->device);
}

void stream_contexts(Handle handle, Handle* context, Handle* green_context) {
  stream_context(handle, context);
  if (green_context) *green_context = 0;
}

StreamPtr observable_stream(Handle handle) {
  StreamPtr stream = use_stream(handle);
  if (stream->capture) invalidate(*stream->capture, kCaptureUnsupported, "the stream is capturing");
  check_unsafe_call();
  return stream;
}

void stream_query(Handle handle) { query(all_work_of(observable_stream(handle))); }
void stream_synchronize(Handle handle) { wait_for_stream(observable_stream(handle)); }

void launch_host_function(Handle handle, void (*function)(void*), void* data) {
  require(function, "null function");
  submit(use_stream(handle), {Operation::kHostFunction, [=] { function(data); }});
}

// ---- Events

EventPtr find_event(Handle handle) { return lookup(events, handle, "not a live event"); }

void event_create(Handle* handle, unsigned flags) {
  Handle& result = out(handle);
  require(flags < 8, "unknown flags");
  require(!(flags & kInterprocess) || (flags & kDisableTiming), "interprocess events cannot time");
  auto event = std::make_shared<Event>();
  event->device = current_device();
  event->flags = flags;
  events[result = new_handle()] = event;
}

void event_destroy(Handle handle) {
  find_event(handle)->destroyed = true;
  events.erase(handle);
}

void record_now(Event& event, const StreamPtr& stream) {
  const auto milliseconds = std::make_shared<double>();
  event.capture = nullptr;
  event.milliseconds = milliseconds;
  event.mark = enqueue(stream, {Operation::kMarker, [milliseconds] {
                                  const auto now = std::chrono::steady_clock::now();
                                  *milliseconds = now.time_since_epoch().count() / 1e6;
                                }});
}

void wait_now(Event& event, const StreamPtr& stream) {
  enqueue(stream, {Operation::kMarker, {}, {event.mark}});
}

// An external node acts on the event as it stands at each launch of the graph.
void add_external_node(Stream& stream, const EventPtr& event,
                       void (*action)(Event&, const StreamPtr&)) {
  require(stream.capture != nullptr, "the external flag needs a capture", kIllegalState);
  add_node(stream, [=](const StreamPtr& target) {
    if (event->destroyed) note_violation("the graph refers to a destroyed event");
    action(*event, target);
  });
}

void event_record_with_flags(Handle event_handle, Handle stream_handle, unsigned flags) {
  const EventPtr event = find_event(event_handle);
  const StreamPtr stream = use_stream(stream_handle);
  require(flags <= kExternal, "unknown flags");
  require(event->device == stream->device, "the event belongs to another context", kInvalidHandle);
  if (flags == kExternal) return add_external_node(*stream, event, record_now);
  if (!stream->capture) return record_now(*event, stream);
  event->capture = stream->capture;
  event->clock = stream->clock;
}

void event_record(Handle event, Handle stream) { event_record_with_flags(event, stream, 0); }

void stream_wait_event(Handle stream_handle, Handle event_handle, unsigned flags) {
  const EventPtr event = find_event(event_handle);
  const StreamPtr stream = use_stream(stream_handle);
  require(flags <= kExternal, "unknown flags");
  if (flags == kExternal) return add_external_node(*stream, event, wait_now);
  if (event->capture) return join_capture(stream, *event);
  if (!event->mark.stream) return;
  if (stream->capture) {
    invalidate(*stream->capture, kCaptureIsolation, "the event was recorded outside the capture");
  }
  wait_now(*event, stream);
}

EventPtr observable_event(Handle handle) {
  EventPtr event = find_event(handle);
  if (event->capture) invalidate(*event->capture, kCapturedEvent, "the event is captured");
  check_unsafe_call();
  return event;
}

void event_query(Handle handle) { query({observable_event(handle)->mark}); }
void event_synchronize(Handle handle) { wait_for({observable_event(handle)->mark}); }

void event_elapsed(float* milliseconds, Handle start_handle, Handle end_handle) {
  const EventPtr start = observable_event(start_handle), end = observable_event(end_handle);
  for (const EventPtr& event : {start, end}) {
    require(event->mark.stream && !(event->flags & kDisableTiming),
            "the event is unrecorded or has no timing", kInvalidHandle);
  }
  query({start->mark, end->mark});
  out(milliseconds) = static_cast<float>(*end->milliseconds - *start->milliseconds);
}

}  // namespace

StreamPtr find_stream(Handle handle) {
  if (handle > kPerThread) return created_stream(handle);
  thread_local const Handle thread_number = new_handle();
  const bool legacy = handle == kLegacy || (!handle && !this_thread().per_thread_default);
  StreamPtr& stream = default_streams[{current_device(), legacy ? 0 : thread_number}];
  if (!stream) {
    stream = new_stream(0);
    stream->legacy = legacy;
  }
  return stream;
}

StreamPtr use_stream(Handle handle) {
  StreamPtr stream = find_stream(handle);
  if (stream->legacy) check_legacy_use(stream->device);
  if (stream->capture && stream->capture->invalidated) fail(kCaptureInvalidated);
  return stream;
}

Mark enqueue(const StreamPtr& stream, Operation operation) {
  for (Mark& mark : implicit_dependencies(*stream)) operation.after.push_back(std::move(mark));
  if (operation.kind != Operation::kMarker) ++process().pending;
  stream->queue.push_back(std::move(operation));
  busy[stream->id] = stream;
  return end_of(stream);
}

void submit(const StreamPtr& stream, Operation operation) {
  if (stream->capture) {
    add_node(*stream, [operation](const StreamPtr& target) { enqueue(target, operation); });
  } else {
    enqueue(stream, std::move(operation));
  }
}

void wait_for_stream(const StreamPtr& stream) { wait_for(all_work_of(stream)); }

// Newer streams go first, so that a missing dependency is not hidden by the order of creation.
void finish_work_on(int device) {
  std::vector<Mark> marks = all_work_on(device);
  std::reverse(marks.begin(), marks.end());
  complete(marks);
}

void wait_for_device(int device) {
  ++process().synchronizations;
  finish_work_on(device);
  if (process().sticky) fail(process().sticky);
}

void drain() {
  std::vector<Mark> marks;
  for (auto it = busy.rbegin(); it != busy.rend(); ++it) marks.push_back(end_of(it->second));
  complete(marks);
}

void reset_streams(int device) {
  abandon_captures(device);
  complete(all_work_on(device));
  const auto owned = [&](const auto& object) { return object->device == device; };
  erase_where(streams, owned);
  erase_where(default_streams, owned);
  erase_where(events, owned);
}

void count_streams(Census& census) {
  census["streams"] = streams.size();
  census["events"] = events.size();
}

// Stricter than real drivers, which often take the context from the stream or event: cuda.h lists
// CUDA_ERROR_INVALID_CONTEXT for these calls, so a program cannot count on that.
void define_streams() {
  define<stream_create>("cuStreamCreate", kContext);
  define<stream_create_with_priority>("cuStreamCreateWithPriority", kContext);
  define<stream_destroy>("cuStreamDestroy", kContext);
  define<stream_flags>("cuStreamGetFlags", kContext);
  define<stream_id>("cuStreamGetId", kHealthy);
  define<stream_device>("cuStreamGetDevice", kHealthy);
  define<stream_context>("cuStreamGetCtx", kHealthy);
  define<stream_contexts>("cuStreamGetCtx", kHealthy, nullptr, 12050);
  define<stream_query>("cuStreamQuery", kContext);
  define<stream_synchronize>("cuStreamSynchronize", kContext);
  define<stream_wait_event>("cuStreamWaitEvent", kContext);
  define<launch_host_function>("cuLaunchHostFunc", kContext);
  define<event_create>("cuEventCreate", kContext);
  define<event_destroy>("cuEventDestroy", kContext);
  define<event_record>("cuEventRecord", kContext);
  define<event_record_with_flags>("cuEventRecordWithFlags", kContext);
  define<event_query>("cuEventQuery", kHealthy);
  define<event_synchronize>("cuEventSynchronize", kContext);
  define<event_elapsed>("cuEventElapsedTime", kContext);
}

}  // namespace standin
