// Streams, events and captures: the parts that order work.
#pragma once

#include <deque>
#include <thread>

#include "driver.h"

namespace standin {

struct Stream;
struct Capture;
using StreamPtr = std::shared_ptr<Stream>;

// Reached once `stream` has finished its first `count` operations.
struct Mark {
  StreamPtr stream;
  u64 count = 0;
};

struct Operation {
  enum Kind { kMarker, kDeviceWork, kHostFunction };

  Kind kind;
  std::function<void()> run = {};
  std::vector<Mark> after = {};
  const char* call = this_thread().call;
};

// For each stream of a capture, how many of its nodes come before some point.
using Clock = std::map<const Stream*, u64>;

struct Stream {
  int device = 0;
  unsigned flags = 0;
  bool legacy = false;
  bool in_host_function = false;
  Handle id = new_handle();
  u64 finished = 0;
  std::deque<Operation> queue;
  std::shared_ptr<Capture> capture;
  Clock clock;

  bool blocking() const { return !legacy && !(flags & 1); }
};

struct Event {
  int device = 0;
  unsigned flags = 0;
  bool destroyed = false;
  Mark mark;
  std::shared_ptr<double> milliseconds;
  std::shared_ptr<Capture> capture;  // set if last recorded inside one
  Clock clock;
};

// Puts one captured step on the stream that a graph is launched into.
using Node = std::function<void(const StreamPtr&)>;

struct Capture {
  u64 id = 0;
  int mode = 0;
  bool active = true;
  bool invalidated = false;
  std::thread::id thread;
  std::vector<StreamPtr> streams;  // the origin comes first
  std::vector<Node> nodes;         // in call order, which respects every dependency
  Clock clock;
};

// ---- streams.cpp

StreamPtr find_stream(Handle);
// As find_stream, for a call that uses the stream and so falls under the capture rules.
StreamPtr use_stream(Handle);
Mark enqueue(const StreamPtr&, Operation);
// Queues the operation, or adds it to the graph if the stream is capturing.
void submit(const StreamPtr&, Operation);
void wait_for_stream(const StreamPtr&);
void wait_for_device(int device);
// As wait_for_device, but is not counted, and leaves a fault for the next call to report.
void finish_work_on(int device);
void drain();

// ---- capture.cpp

[[noreturn]] void invalidate(Capture&, int code, const char* why);
void add_node(Stream&, Node);
void join_capture(const StreamPtr&, const Event&);
void check_unsafe_call();
void check_legacy_use(int device);
void check_no_capture(int device);
void abandon_captures(int device);

}  // namespace standin
