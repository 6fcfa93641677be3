// Numbers the places in the user's code, so that a block can record one in four bytes.
//
// A site is the innermost few frames that are the user's. If the stack has none, as when the
// program is itself an installed package, it is the innermost library frame.
#pragma once

#include <nanobind/nanobind.h>
#include <tsl/robin_map.h>

#include <array>
#include <string>
#include <tuple>
#include <vector>

#include "types.h"

namespace arena {

// Every call needs the GIL.
class Sites {
 public:
  // Files are told apart by the start of their path. `own` frames are never shown.
  Sites(std::vector<std::string> own, std::vector<std::string> libraries)
      : own_(std::move(own)), libraries_(std::move(libraries)), sites_(1) {}

  SiteId here() noexcept;
  // Makes here() return `site` on this thread, which works for another, until called with 0.
  static void lend(SiteId site);
  // File, line and function, innermost first.
  std::vector<std::tuple<nanobind::object, int, nanobind::object>> frames(SiteId site) const;

 private:
  static constexpr size_t kDepth = 3, kMaxEntries = 1 << 16;

  enum class Origin : u8 { kUser, kLibrary, kOwn };

  struct Place {
    PyCodeObject* code = nullptr;
    int position = 0;  // an instruction in numbers_, since that is quick to find; else a line
    bool operator==(const Place& other) const {
      return code == other.code && position == other.position;
    }
  };
  using Stack = std::array<Place, kDepth>;

  struct Hash {
    size_t operator()(const void* pointer) const;
    size_t operator()(const Stack& stack) const;
  };

  Stack walk();
  SiteId learn(const Stack& stack);
  Origin origin_of(PyCodeObject* code);

  const std::vector<std::string> own_, libraries_;
  tsl::robin_map<const void*, Origin, Hash> origins_;
  tsl::robin_map<Stack, SiteId, Hash> numbers_, by_lines_;
  std::vector<Stack> sites_;
  std::vector<nanobind::object> codes_;  // kept alive, so that no address is reused
};

}  // namespace arena
