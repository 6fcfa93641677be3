// What the native entry points of NumPy and PyTorch share: allocation by address, from any thread.
//
// The GIL is taken only to grow the arena, to name a call site while those are recorded, and to
// find the caller's scope while one with reclaim=True is open.
#pragma once

#include <functional>
#include <string>

#include "python/objects.h"

namespace arena {

constexpr Stream kCpuStream = 0;

// Why a framework gets no memory.
struct Refusal {
  std::string message;
  bool out_of_memory = false, interrupted = false;
};

// False once the interpreter is shutting down, when taking the GIL would end the thread.
bool python_is_running();

// False for a thread that a framework started for itself, and once Python is shutting down.
bool is_python_thread();

// Holds the GIL. A daemon thread that Python would end here sleeps until the process ends instead.
class Gil {
 public:
  Gil();
  Gil(const Gil&) = delete;
  ~Gil() { PyGILState_Release(state_); }

 private:
  const PyGILState_STATE state_;
};

// Runs `call` with the GIL, from any thread, and returns its result if that is an int, or else 0.
// An exception of the `expected` class is thrown as a Refusal. Any other is taken to come from a
// signal handler, as KeyboardInterrupt does during a wait. It cannot pass through a framework's
// allocator, so it is raised when Python next runs, and the call is refused as interrupted.
u64 call_python(const std::function<nanobind::object()>& call, nanobind::handle expected);

// Waits a few seconds at most for other threads to leave call_python. Needs the GIL.
void wait_for_python_calls();

class Hook {
 public:
  // `make_room(size, stream)` grows the arena or raises. Making and destroying need the GIL.
  Hook(nanobind::object arena, nanobind::object make_room, Space space,
       bool announces_captures = false);

  // 0 if there is no room without growing. Without the GIL, the block has no call site.
  u64 try_alloc(u64 size, Stream stream, bool may_take_gil = true, Contents contents = {}) {
    if (size > kMaxBlockBytes) return 0;
    Request request{size, stream, may_take_gil ? 0 : kAnyScope, 0, kFramework | kByAddress, space_};
    if (may_take_gil && (owner_.sites || heap.scopes.reclaim_frameworks())) locate(request);
    // No scope may reclaim pointers to Python objects, since NumPy follows them when the array
    // dies.
    if (contents.objects) request.scope = 0;
    request.contents = contents;
    request.announces_captures = announces_captures_;
    const Placed placed = heap.alloc(request);
    if (placed.attention && may_take_gil) collect_findings();
    return placed.address;
  }

  // Makes room for a block, which another thread may then take first. Throws Refusal.
  void grow(u64 size, Stream stream);

  // Allocates on the host, growing until the block fits. Throws Refusal. Returns 0 where the
  // framework's own allocator must serve: in a forked child, after close(), during shutdown,
  // after an interrupt, and for Python code that runs while this thread is growing an arena.
  // A thread that must not take the GIL passes `grow_elsewhere`, which returns false to give up.
  u64 alloc_on_host(u64 size, const std::function<bool()>& grow_elsewhere = {},
                    Contents contents = {});

  // False if the address is not this arena's.
  bool free(u64 address, bool may_take_gil = true) noexcept {
    // A trace has no use for the site of a free.
    const bool located = may_take_gil && owner_.sites && heap.poisons();
    const auto last = heap.drop_address(address, located ? site() : 0);
    if (last) heap.after_drop(*last);
    // On the host the free has checked the guards, and the process may die before it allocates.
    const bool checked = last && located && space_ == Space::kPrivate;
    if (checked && is_python_thread() && heap.has_findings()) collect_findings();
    return last.has_value();
  }

  // For a block that another allocator places: its call site, and then what it leaves to be read.
  SiteId caller() const { return owner_.sites ? site() : 0; }
  void attend() const {
    if (owner_.sites && heap.has_news()) collect_findings();
  }

  // Whether anything looks at single blocks: poison, call sites, or a scope that would reclaim one.
  bool watches_blocks() const {
    return owner_.sites || heap.poisons() || heap.scopes.reclaim_frameworks();
  }

  bool serves(nanobind::handle arena) const { return arena_.is(arena); }

 private:
  void locate(Request& request);
  SiteId site() const noexcept;
  void collect_findings() const;

  const nanobind::object arena_, make_room_, arena_error_;
  const Allocator& owner_;
  const Space space_;
  const bool announces_captures_;

 public:
  SharedHeap& heap;
};

}  // namespace arena
