#include "sites.h"

#include <frameobject.h>

#include <algorithm>
#include <string_view>
#include <utility>

namespace nb = nanobind;

namespace arena {
namespace {

constexpr u64 kMixer = 0x9E3779B97F4A7C15ull;

thread_local SiteId lent_site = 0;

int instruction_of(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetLasti(frame);
#else
  return frame->f_lasti * 2;
#endif
}

}  // namespace

Sites::Sites(const Prefixes& own, const Prefixes& libraries, const Prefixes& wrappers) : sites_(1) {
  for (const std::string& prefix : own) prefixes_.emplace_back(prefix, Origin::kOwn);
  for (const std::string& prefix : libraries) prefixes_.emplace_back(prefix, Origin::kLibrary);
  for (const std::string& prefix : wrappers) prefixes_.emplace_back(prefix, Origin::kWrapper);
  std::stable_sort(prefixes_.begin(), prefixes_.end(),
                   [](const auto& a, const auto& b) { return a.first.size() > b.first.size(); });
}

size_t Sites::Hash::operator()(const void* pointer) const {
  return (reinterpret_cast<u64>(pointer) * kMixer) >> 32;
}

size_t Sites::Hash::operator()(const Stack& stack) const {
  u64 hash = 0;
  for (const Place& place : stack) {
    hash = (hash + reinterpret_cast<u64>(place.code) + place.position) * kMixer;
  }
  return hash >> 32;
}

Sites::Origin Sites::origin_of(PyCodeObject* code) {
  const auto known = origins_.find(code);
  return known != origins_.end() ? known->second : learn_origin(code);
}

Sites::Origin Sites::learn_origin(PyCodeObject* code) {
  const char* text = PyUnicode_AsUTF8(code->co_filename);
  if (!text) PyErr_Clear();
  const std::string_view path = text ? text : "";
  const auto prefix = std::find_if(prefixes_.begin(), prefixes_.end(), [&](const auto& each) {
    return path.substr(0, each.first.size()) == each.first;
  });
  const Origin origin = prefix == prefixes_.end() ? Origin::kUser : prefix->second;
  if (origins_.size() < kMaxEntries) {
    origins_.emplace(code, origin);
    codes_.push_back(nb::borrow(reinterpret_cast<PyObject*>(code)));
  }
  return origin;
}

Sites::Stack Sites::walk() {
  Stack stack;
  Place &library = stack[kDepth], wrapper;
  size_t depth = 0;
  PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get());
  while (frame) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    Py_DECREF(code);  // the frame is running, so it keeps its code alive
    const Origin origin = origin_of(code);
    if (origin == Origin::kUser) {
      stack[depth++] = {code, instruction_of(frame)};
      if (depth == kDepth) break;
    } else if (depth) {
      break;
    } else if (origin == Origin::kLibrary && !library.code) {
      library = {code, instruction_of(frame)};
    } else if (origin == Origin::kWrapper && !wrapper.code) {
      wrapper = {code, instruction_of(frame)};
    }
    PyFrameObject* caller = PyFrame_GetBack(frame);
    Py_DECREF(frame);
    frame = caller;
  }
  Py_XDECREF(frame);
  if (!depth) stack[0] = library.code ? std::exchange(library, {}) : wrapper;
  return stack;
}

void Sites::lend(SiteId site) { lent_site = site; }

SiteId Sites::here() noexcept {
  if (lent_site) return lent_site;
  // This runs inside deallocators. Making frame objects must neither start a collection, which
  // would come back here, nor disturb an exception on its way up.
  const nb::error_scope pending;
  const int collecting = PyGC_Disable();
  const Stack stack = walk();
  if (collecting) PyGC_Enable();

  if (!stack[0].code) return 0;
  const auto known = numbers_.find(stack);
  if (known != numbers_.end()) return known->second;
  return numbers_.size() < kMaxEntries ? learn(stack) : 0;
}

// Stacks on the same lines share a site. Even one call has several instructions, because the
// interpreter moves it when it specialises a loop.
SiteId Sites::learn(const Stack& stack) {
  Stack lines = stack;
  for (Place& place : lines) {
    if (place.code) place.position = PyCode_Addr2Line(place.code, place.position);
  }
  const auto [entry, fresh] = by_lines_.emplace(lines, static_cast<SiteId>(sites_.size()));
  if (fresh) {
    for (const Place& place : lines) {
      if (place.code) codes_.push_back(nb::borrow(reinterpret_cast<PyObject*>(place.code)));
    }
    sites_.push_back(lines);
  }
  return numbers_[stack] = entry->second;
}

Sites::Frame Sites::describe(Place place) {
  return {nb::borrow(place.code->co_filename), place.position, nb::borrow(place.code->co_name)};
}

std::vector<Sites::Frame> Sites::frames(SiteId site) const {
  std::vector<Frame> found;
  if (site >= sites_.size()) return found;
  for (size_t depth = 0; depth < kDepth && sites_[site][depth].code; ++depth) {
    found.push_back(describe(sites_[site][depth]));
  }
  return found;
}

std::optional<Sites::Frame> Sites::library_frame(SiteId site) const {
  if (site >= sites_.size() || !sites_[site][kDepth].code) return std::nullopt;
  return describe(sites_[site][kDepth]);
}

}  // namespace arena
