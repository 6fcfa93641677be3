// What the native entry points of NumPy and PyTorch share: allocation by address, from any thread.
//
// The GIL is taken only to grow the arena, to name a call site while those are recorded, and to
// find the caller's scope while one with reclaim=True is open.
#pragma once

#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "python/objects.h"

namespace arena {

// Why a framework gets no memory.
struct Refusal {
  std::string message;
  bool out_of_memory = false;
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

// Holds the GIL, and keeps an exception that is on its way up out of the way.
struct InPython {
  Gil gil;
  nanobind::error_scope pending;
};

class Hook {
 public:
  // `make_room(size, stream)` grows the arena or raises. Making and destroying need the GIL.
  Hook(nanobind::object arena, nanobind::object make_room, Space space);

  // 0 if there is no room without growing.
  u64 try_alloc(u64 size, Stream stream) {
    Request request{size, stream, 0, 0, kFramework | kByAddress, space_};
    if (owner_.sites || heap.scopes.reclaim_frameworks()) locate(request);
    const Placed placed = heap.alloc(request);
    if (placed.attention) attend();
    return placed.address;
  }

  // The same for a thread that must not take the GIL. Its block has no call site.
  u64 try_alloc_no_gil(u64 size, Stream stream) {
    return heap.alloc({size, stream, kAnyScope, 0, kFramework | kByAddress, space_}).address;
  }

  // Makes room for a block, which another thread may then take first. Throws Refusal.
  void grow(u64 size, Stream stream);

  // Grows until the block fits. Throws Refusal.
  u64 alloc_growing(u64 size, Stream stream);

  // False if the address is not this arena's.
  bool free(u64 address) noexcept {
    const std::optional<bool> last = heap.drop_address(address, owner_.sites ? site() : 0);
    if (last) heap.after_drop(*last);
    return last.has_value();
  }

  // The same for a thread that must not take the GIL.
  bool free_no_gil(u64 address) noexcept {
    const std::optional<bool> last = heap.drop_address(address, 0);
    if (last) heap.after_drop(*last);
    return last.has_value();
  }

  bool serves(nanobind::handle arena) const { return arena_.is(arena); }

  // The call sites that have allocated through this hook, and the unknown one. Needs the GIL.
  std::vector<SiteId> sites_seen() const { return {sites_seen_.begin(), sites_seen_.end()}; }

 private:
  void locate(Request& request);
  SiteId site() const noexcept;
  void attend() const;

  const nanobind::object arena_, make_room_, arena_error_;
  const Allocator& owner_;
  const Space space_;
  std::unordered_set<SiteId> sites_seen_ = {SiteId{0}};

 public:
  SharedHeap& heap;
};

void bind_torch_cpu_hook(nanobind::module_& module);

}  // namespace arena
