// Writes the heap's events as rows of the recorded format, which docs/traces.md describes.
// A program can make millions of events a second, which is too many for Python to format.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <charconv>
#include <cstring>
#include <unordered_set>

#include "objects.h"

namespace nb = nanobind;

namespace arena {
namespace {

using EventFields = std::tuple<int, BlockId, u64, u64, SiteId>;  // kind, id, address, size, site

// It remembers only live blocks, segments and sites. Around the start of a recording it skips
// repeated events and unmatched frees.
class TraceText {
 public:
  void add(const TraceEvent& event) {
    switch (event.kind) {
      case TraceEvent::kAlloc:
        if (!numbers_.emplace(event.id, last_number_ + 1).second) return;
        note_site(event.site);
        any_work = true;
        return row("alloc,", ++last_number_, ",", event.size, ",", event.address, ",",
                   u64{event.site}, ",\n");
      case TraceEvent::kFree:
        if (const auto entry = numbers_.find(event.id); entry != numbers_.end()) {
          row("free,", entry->second, ",,,,\n");
          numbers_.erase_fast(entry);
        }
        return;
      case TraceEvent::kStep:
        any_work = true;
        return row("step,,,,,\n");
      case TraceEvent::kGrow:
        if (segments_.insert(event.address).second) segment_row("grow,,", event);
        return;
      case TraceEvent::kShrink:
        if (segments_.erase(event.address)) segment_row("shrink,,", event);
    }
  }

  // The sites that the rows are the first to use, and the rows.
  std::tuple<std::vector<SiteId>, std::string> take() {
    return {std::exchange(new_sites_, {}), std::exchange(text_, {})};
  }

  bool any_work = false;

 private:
  static constexpr size_t kDigits = 20, kLongestRow = 4 * kDigits + 16;

  static char* put(char* at, u64 number) { return std::to_chars(at, at + kDigits, number).ptr; }
  static char* put(char* at, const char* text) { return stpcpy(at, text); }

  void note_site(SiteId site) {
    if (site >= used_sites_.size()) used_sites_.resize(site + 1);
    if (!used_sites_[site]) new_sites_.push_back(site);
    used_sites_[site] = true;
  }

  template <class... Parts>
  void row(Parts... parts) {
    char line[kLongestRow], *end = line;
    ((end = put(end, parts)), ...);
    text_.append(line, end - line);
  }
  void segment_row(const char* start, const TraceEvent& event) {
    row(start, event.size, ",", event.address, ",,\n");
  }

  tsl::robin_map<BlockId, u64, HeapState::AddressHash> numbers_;
  std::unordered_set<u64> segments_;
  std::vector<bool> used_sites_ = {true};  // site 0 has no row
  u64 last_number_ = 0;
  std::vector<SiteId> new_sites_;
  std::string text_;
};

}  // namespace

void bind_trace_text(nb::module_& module) {
  nb::class_<TraceText>(module, "TraceText")
      .def(nb::init())
      .def("add",
           [](TraceText& self, const std::vector<EventFields>& events) {
             for (const auto& [kind, id, address, size, site] : events) {
               self.add({static_cast<TraceEvent::Kind>(kind), site, id, address, size});
             }
           })
      .def("add_recorded",
           [](TraceText& self, Reports& reports) {
             for (const TraceEvent& event : reports.take_events()) self.add(event);
           })
      .def("take", &TraceText::take)
      .def_ro("any_work", &TraceText::any_work);
}

}  // namespace arena
