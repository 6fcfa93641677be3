// Numbers the places in the user's code, so that a block can record one in four bytes.
//
// A site is the innermost few frames that are the user's, and the innermost library frame that they
// have called. If the stack has none of the user's, as when the program is itself an installed
// package, that library frame stands in for them.
#pragma once

#include <nanobind/nanobind.h>
#include <tsl/robin_map.h>

#include <array>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "types.h"

namespace arena {

// Every call needs the GIL.
class Sites {
 public:
  using Prefixes = std::vector<std::string>;
  using Frame = std::tuple<nanobind::object, int, nanobind::object>;  // file, line and function

  // Files are told apart by the longest prefix of their path. `own` frames are never shown, and
  // `wrappers` only if the stack has nothing else.
  Sites(const Prefixes& own, const Prefixes& libraries, const Prefixes& wrappers);

  SiteId here() noexcept;
  // Makes here() return `site` on this thread, which works for another, until called with 0.
  static void lend(SiteId site);
  std::vector<Frame> frames(SiteId site) const;  // innermost first
  std::optional<Frame> library_frame(SiteId site) const;

 private:
  static constexpr size_t kDepth = 3, kMaxEntries = 1 << 16;

  enum class Origin : u8 { kUser, kLibrary, kWrapper, kOwn };

  struct Place {
    PyCodeObject* code = nullptr;
    int position = 0;  // an instruction in numbers_, since that is quick to find; else a line
    bool operator==(const Place& other) const {
      return code == other.code && position == other.position;
    }
  };
  using Stack = std::array<Place, kDepth + 1>;  // the library's frame comes last

  struct Hash {
    size_t operator()(const void* pointer) const;
    size_t operator()(const Stack& stack) const;
  };

  Stack walk();
  SiteId learn(const Stack& stack);
  Origin origin_of(PyCodeObject* code);
  Origin learn_origin(PyCodeObject* code);
  static Frame describe(Place place);

  std::vector<std::pair<std::string, Origin>> prefixes_;  // the longest first
  tsl::robin_map<const void*, Origin, Hash> origins_;
  tsl::robin_map<Stack, SiteId, Hash> numbers_, by_lines_;
  std::vector<Stack> sites_;
  std::vector<nanobind::object> codes_;  // kept alive, so that no address is reused
};

}  // namespace arena
