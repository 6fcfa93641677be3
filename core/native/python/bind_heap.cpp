// Heap, for the Python that runs once per scope, step or segment.
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "devices/cuda.h"
#include "objects.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nanobind::detail {

// A span is a (begin, end) pair in Python, and a space is whether it is private.
template <>
struct type_caster<arena::Span> {
  using Pair = std::pair<arena::u64, arena::u64>;
  NB_TYPE_CASTER(arena::Span, const_name("tuple[int, int]"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    Pair pair;
    if (!try_cast(source, pair)) return false;
    value = {pair.first, pair.second};
    return true;
  }
  static handle from_cpp(arena::Span span, rv_policy policy, cleanup_list* cleanup) noexcept {
    return make_caster<Pair>::from_cpp(Pair{span.begin, span.end}, policy, cleanup);
  }
};

template <>
struct type_caster<arena::Space> {
  NB_TYPE_CASTER(arena::Space, const_name("bool"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    value = source.is(Py_True) ? arena::Space::kPrivate : arena::Space::kShared;
    return PyBool_Check(source.ptr());
  }
};

}  // namespace nanobind::detail

namespace arena {
namespace {

auto record_type(const char* name) { return python_class("arena_core.records", name); }

nb::list describe(const std::vector<BlockInfo>& blocks) {
  static constexpr const char* kFates[] = {"live", "freed", "dropped", "scope",
                                           "step", "reset", "closed"};
  const auto type = record_type("BlockInfo");
  nb::list records;
  for (const BlockInfo& block : blocks) {
    records.append(type(block.id, block.address, block.size, kFates[static_cast<u8>(block.fate)],
                        bool(block.flags & kPersistent), bool(block.flags & kFramework),
                        bool(block.flags & kViewed), block.pins, block.views, block.born_step,
                        block.died_step, block.born_site, block.died_site, block.view_site,
                        block.scope ? block.scope->name : "",
                        block.scope ? static_cast<int>(block.scope->depth) : -1));
  }
  return records;
}

nb::object describe(const std::optional<BlockInfo>& block) {
  return block && block->id ? nb::object(describe(std::vector{*block})[0]) : nb::none();
}

void bind_blocks(nb::class_<SharedHeap>& heap) {
  heap.def("alloc",
           [](SharedHeap& self, u64 size, Stream stream, ScopeId scope, SiteId site, u16 flags,
              Space space) {
             const Placed placed = self.alloc({size, stream, scope, site, flags, space});
             return std::pair(placed.id, placed.address);
           })
      .def("free", &Heap::free)
      .def("drop",
           [](SharedHeap& self, BlockId id, SiteId site) { self.after_drop(self.drop(id, site)); })
      .def("drop_address",
           [](SharedHeap& self, u64 address, SiteId site) {
             const std::optional<bool> last = self.drop_address(address, site);
             self.after_drop(last.value_or(false));
             return last.has_value();
           })
      .def("add_view", &Heap::add_view)
      .def("hold", &Heap::hold)
      .def("drop_view", [](SharedHeap& self, BlockId id) { self.after_drop(self.drop_view(id)); })
      .def("alive", &Heap::alive)
      .def("pin", &Heap::pin)
      .def("unpin", &Heap::unpin)
      .def("persist", &Heap::persist)
      .def("record_stream", &Heap::record_stream)
      .def("info", [](SharedHeap& self, BlockId id) { return describe(self.info(id)); })
      .def("ever_issued", &Heap::ever_issued)
      .def("streams_of", &Heap::streams_of)
      .def("known_streams", &Heap::known_streams)
      .def("capturing", &Heap::capturing)
      .def("collect", &Heap::collect)
      .def("take_device_error", &Heap::take_device_error)
      .def("close", &Heap::close, Unlocked())
      .def("holders", &Heap::holders)
      .def_prop_ro("released_fd", &SharedHeap::released_fd)
      .def_prop_ro("usable", &Heap::usable);
}

// Reclaims without the GIL. A million ids take long to list, so other threads get turns meanwhile.
template <class Work>
nb::list reclaim(bool list_dead, Work work) {
  std::vector<BlockId> dead;
  {
    const GilReleased unlocked;
    work(list_dead ? &dead : nullptr);
  }
  nb::list ids;
  for (const BlockId id : dead) {
    ids.append(id);
    if (ids.size() % 8192 == 0) const GilReleased turn;
  }
  return ids;
}

void bind(nb::class_<Scopes> scopes) {
  scopes.def("enter", &Scopes::enter)
      .def("keep", &Scopes::keep)
      .def("mark_step_boundary", &Scopes::mark_step_boundary)
      .def("advance_step", &Scopes::advance_step)
      .def("exit",
           [](Scopes& self, ScopeId scope, bool failed, SiteId site, bool list_dead) {
             return reclaim(list_dead, [&](auto* dead) { self.exit(scope, failed, site, dead); });
           })
      .def("reset", [](Scopes& self, SiteId site, bool list_dead) {
        return reclaim(list_dead, [&](auto* dead) { self.reset(site, dead); });
      });
}

void bind(nb::class_<Captures> captures) {
  captures.def("begin", &Captures::begin)
      .def("end", &Captures::end)
      .def("create", &Captures::create)
      .def("expect", &Captures::expect, "capture"_a, "stream"_a = 0)
      .def("release", &Captures::release, Unlocked())
      .def("take_skipped", &Captures::take_skipped);
}

void bind(nb::class_<Ranges> ranges) {
  ranges.def("prepare", &Ranges::prepare)
      .def("aim", &Ranges::aim)
      .def("hide_gaps", &Ranges::hide_gaps)
      .def("release_idle_pages", &Ranges::release_idle_pages, Unlocked())
      .def("show_gaps", &Ranges::show_gaps)
      .def("pause", &Ranges::pause)
      .def("contents", &Ranges::contents)
      .def("restore_poison", &Ranges::restore_poison, Unlocked())
      .def("resume", &Ranges::resume, Unlocked())
      .def("paused", &Ranges::paused)
      .def("footprint", &Ranges::footprint)
      .def("free_below", &Ranges::free_below)
      .def("add", &Ranges::add, Unlocked())
      .def("withdraw", &Ranges::withdraw, Unlocked())
      .def("add_framework_stream", &Ranges::add_framework_stream)
      .def("drain", &Ranges::drain, Unlocked())
      .def("drain_helps", &Ranges::drain_helps)
      .def("drain_due", &Ranges::drain_due)
      .def("empty_quarantine", &Ranges::empty_quarantine)
      .def("awaited_streams", &Ranges::awaited_streams);
}

void bind(nb::class_<Checks> checks) {
  checks.def("verify_all", &Checks::verify_all, Unlocked())
      .def("queued", &Checks::queued)
      .def("bad_reads",
           [](Checks& self) {
             static constexpr const char* kTaints[] = {"unwritten", "freed", "past the end"};
             nb::list found;
             for (const BadRead& each : self.bad_reads()) {
               found.append(nb::make_tuple(kTaints[static_cast<u8>(each.taint)],
                                           describe(std::optional(each.block)), each.site));
             }
             return found;
           })
      .def("is_tag", &Checks::is_tag)
      .def("report_tag", &Checks::report_tag)
      .def_static("strip_tags", &Tags::strip)
      .def("enable_traps", &Checks::enable_traps)
      .def("trap_at", [](Checks& self, u64 address) { return describe(self.trap_at(address)); })
      .def("lift_trap", &Checks::lift_trap)
      .def("missed_traps", &Checks::missed_traps)
      .def("harvest",
           [](Checks& self, u64 through) {
             nb::list found;
             for (const Corruption& each : self.harvest(through)) {
               found.append(record_type("Corruption")(
                   each.overrun, each.address, describe(std::optional(each.block)), each.site));
             }
             return found;
           })
      .def("leaks", [](Checks& self) {
        nb::list found;
        for (const Leak& leak : self.leaks()) {
          found.append(record_type("Leak")(leak.site, leak.bytes, leak.steps, leak.bytes_per_step));
        }
        return found;
      });
}

void bind(nb::class_<Reports> reports) {
  reports.def("record", &Reports::record)
      .def("take_events",
           [](Reports& self) {
             nb::list events;
             for (const TraceEvent& event : self.take_events()) {
               events.append(nb::make_tuple(static_cast<int>(event.kind), event.id, event.address,
                                            event.size, event.site));
             }
             return events;
           })
      .def("blocks_at", [](Reports& self, u64 at) { return describe(self.blocks_at(at)); })
      .def("framework_block", &Reports::framework_block)
      .def("dead_at", &Reports::dead_at)
      .def("live_blocks", [](Reports& self) { return describe(self.live_blocks()); })
      .def("live_blocks_after", [](Reports& self, BlockId after,
                                   size_t most) { return describe(self.live_blocks(after, most)); })
      .def("stale_blocks", [](Reports& self) { return describe(self.stale_blocks()); })
      .def("counters",
           [](Reports& self) {
             const Counters counters = self.counters();
             nb::dict figures;
#define ARENA_FIGURE(name) figures[#name] = counters.name;
             ARENA_COUNTERS(ARENA_FIGURE)
#undef ARENA_FIGURE
             return figures;
           })
      .def("reset_peaks", &Reports::reset_peaks)
      .def("show_counters",
           [](Reports& self, u64 page) { self.show_counters(reinterpret_cast<Counters*>(page)); });
}

}  // namespace

void bind_heap(nb::module_& module) {
  nb::class_<HeapOptions>(module, "HeapOptions")
      .def(nb::init<Stream, bool, bool, u64, u32>(), "stream"_a, "poison"_a, "debug"_a,
           "quarantine_bytes"_a, "seed"_a);

  nb::class_<SharedHeap> heap(module, "Heap");
  heap.def_static("on_host",
                  [](const HeapOptions& options, u32 word) {
                    return new SharedHeap(std::make_unique<HostDevice>(word), options);
                  })
      .def_static("on_cuda", [](const HeapOptions& options, u32 word,
                                const std::function<u64(const char*)>& resolve, u64 context,
                                u64 fill_kernel, u64 check_kernel, Span staging, Span results) {
        const CudaSetup setup{context, word, fill_kernel, check_kernel, staging, results};
        return new SharedHeap(std::make_unique<CudaDevice>(resolve, setup), options);
      });
  bind_blocks(heap);
  bind(nb::class_<Scopes>(module, "Scopes"));
  bind(nb::class_<Ranges>(module, "Ranges"));
  bind(nb::class_<Captures>(module, "Captures"));
  bind(nb::class_<Checks>(module, "Checks"));
  bind(nb::class_<Reports>(module, "Reports"));
  heap.def_ro("scopes", &Heap::scopes)
      .def_ro("ranges", &Heap::ranges)
      .def_ro("captures", &Heap::captures)
      .def_ro("checks", &Heap::checks)
      .def_ro("growth", &Heap::growth)
      .def_ro("reports", &Heap::reports);

#define ARENA_NAME(name) #name,
  const std::vector<std::string> counters{ARENA_COUNTERS(ARENA_NAME)};
  module.attr("COUNTERS") = nb::tuple(nb::cast(counters));
#undef ARENA_NAME
  module.attr("CHECKED") = kChecked;
  module.attr("PERSISTENT") = static_cast<int>(kPersistent);
  module.attr("FRAMEWORK") = static_cast<int>(kFramework);
  module.attr("BY_ADDRESS") = static_cast<int>(kByAddress);
  module.attr("MAX_BLOCK_BYTES") = kMaxBlockBytes;
}

}  // namespace arena
