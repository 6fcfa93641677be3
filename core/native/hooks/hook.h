// What the native entry points of NumPy and PyTorch share: allocation by address, from any thread.
//
// The GIL is taken only to grow the arena, to name a call site while those are recorded, and to
// find the caller's scope while one with reclaim=True is open.
#pragma once

#include <optional>
#include <string>

#include "python/objects.h"

namespace arena {

// Why a framework gets no memory.
struct Refusal {
  std::string message;
  bool out_of_memory = false;
};

// False once the interpreter is shutting down, when taking the GIL would end the thread.
bool python_is_running();

// Holds the GIL, and keeps an exception that is on its way up out of the way.
struct InPython {
  nanobind::gil_scoped_acquire gil;
  nanobind::error_scope pending;
};

class Hook {
 public:
  // `make_room(size, stream)` grows the arena or raises. Making and destroying need the GIL.
  Hook(nanobind::object arena, nanobind::object make_room, Space space);

  // 0 if there is no room without growing.
  u64 try_alloc(u64 size, Stream stream) {
    Request request{size, stream, 0, 0, kFramework | kByAddress, space_};
    if (owner_.sites || heap.reclaims_frameworks()) {
      locate(request);
    } else if (const u64 address = heap.newest().pick_up(size)) {
      return address;
    }
    const Placed placed = heap.alloc(request);
    if (placed.attention) attend();
    return placed.address;
  }

  // Grows until the block fits. Throws Refusal.
  u64 alloc_growing(u64 size, Stream stream);

  // False if the address is not this arena's.
  bool free(u64 address) noexcept {
    if (heap.newest().lay_down(address)) return true;
    const std::optional<bool> last = heap.drop_address(address, owner_.sites ? site() : 0);
    if (last) heap.after_drop(*last);
    return last.has_value();
  }

  bool serves(nanobind::handle arena) const { return arena_.is(arena); }

 private:
  void locate(Request& request) const;
  SiteId site() const noexcept;
  void attend() const;

  const nanobind::object arena_, make_room_;
  const Allocator& owner_;
  const Space space_;

 public:
  SharedHeap& heap;
};

}  // namespace arena
