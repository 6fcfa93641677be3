#include "heap/use_watch.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <string>

namespace arena {
namespace {

constexpr int kCold = 20;  // MADV_COLD, which Linux has from 5.4
constexpr size_t kFewestSpans = 4;

u64 forks_so_far() {
  static std::atomic<u64> forks;
  [[maybe_unused]] static const int registered = pthread_atfork([] { ++forks; }, nullptr, nullptr);
  return forks;
}

bool advise(Span span, int advice) {
  return !madvise(reinterpret_cast<void*>(span.begin), span.size(), advice);
}

}  // namespace

Span UseWatch::watched_part(Span block) const {
  static const u64 page = sysconf(_SC_PAGESIZE);
  return on_host_ ? Span{align_up(block.begin, page), block.end / page * page} : block;
}

void UseWatch::add(Span block, bool on_host) {
  on_host_ = on_host;
  const Span span = watched_part(block);
  if (stopped_ || span.begin >= span.end || covers(block)) return;
  if (spans_.empty()) forks_ = forks_so_far();
  if (!on_host || (advise(span, MADV_DONTDUMP) && advise(span, kCold))) {
    spans_.emplace(span.begin, span.end);
  } else {
    advise(span, MADV_DODUMP);
  }
}

bool UseWatch::covers(Span block) const {
  const Span span = watched_part(block);
  return span.begin < span.end && spans_.count(span.begin);
}

void UseWatch::note_use(u64 block_address) {
  if (spans_.count(block_address)) answer_ = Touched::kYes;
}

void UseWatch::rewind() {
  if (!on_host_) return;
  for (const auto& [begin, end] : spans_) advise({begin, end}, kCold);
}

Touched UseWatch::touched() {
  if (stopped_ || answer_ == Touched::kYes) return answer_;
  if (spans_.size() < kFewestSpans) return answer_ = Touched::kUnknown;
  if (!on_host_) return answer_ = Touched::kNo;
  std::ifstream mappings("/proc/self/smaps");
  size_t untouched = 0;
  bool watched = false;
  for (std::string line; std::getline(mappings, line);) {
    u64 begin, end, kibibytes;
    if (std::sscanf(line.c_str(), "%" SCNx64 "-%" SCNx64, &begin, &end) == 2) {
      const auto span = spans_.find(begin);
      watched = span != spans_.end() && span->second == end;
    } else if (watched && std::sscanf(line.c_str(), "Referenced: %" SCNu64, &kibibytes) == 1) {
      if (kibibytes) return answer_ = Touched::kYes;
      ++untouched;
    }
  }
  const bool all_seen = untouched == spans_.size() && forks_ == forks_so_far();
  return answer_ = all_seen ? Touched::kNo : Touched::kUnknown;
}

void UseWatch::stop() {
  touched();
  stopped_ = true;
  if (on_host_) {
    for (const auto& [begin, end] : spans_) advise({begin, end}, MADV_DODUMP);
  }
  spans_.clear();
}

}  // namespace arena
