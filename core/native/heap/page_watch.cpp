#include "heap/page_watch.h"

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

Span pages_within(Span block) {
  static const u64 page = sysconf(_SC_PAGESIZE);
  return {align_up(block.begin, page), block.end / page * page};
}

bool advise(Span span, int advice) {
  return !madvise(reinterpret_cast<void*>(span.begin), span.size(), advice);
}

}  // namespace

void PageWatch::add(Span block) {
  const Span span = pages_within(block);
  if (stopped_ || span.begin >= span.end || covers(block)) return;
  if (pages_.empty()) forks_ = forks_so_far();
  if (!advise(span, MADV_DONTDUMP)) return;
  if (advise(span, kCold)) {
    pages_.emplace(span.begin, span.end);
  } else {
    advise(span, MADV_DODUMP);
  }
}

bool PageWatch::covers(Span block) const {
  const Span span = pages_within(block);
  return span.begin < span.end && pages_.count(span.begin);
}

Touched PageWatch::touched() {
  if (stopped_ || answer_ == Touched::kYes) return answer_;
  if (pages_.size() < kFewestSpans) return answer_ = Touched::kUnknown;
  std::ifstream mappings("/proc/self/smaps");
  size_t untouched = 0;
  bool watched = false;
  for (std::string line; std::getline(mappings, line);) {
    u64 begin, end, kibibytes;
    if (std::sscanf(line.c_str(), "%" SCNx64 "-%" SCNx64, &begin, &end) == 2) {
      const auto span = pages_.find(begin);
      watched = span != pages_.end() && span->second == end;
    } else if (watched && std::sscanf(line.c_str(), "Referenced: %" SCNu64, &kibibytes) == 1) {
      if (kibibytes) return answer_ = Touched::kYes;
      ++untouched;
    }
  }
  const bool all_seen = untouched == pages_.size() && forks_ == forks_so_far();
  return answer_ = all_seen ? Touched::kNo : Touched::kUnknown;
}

void PageWatch::stop() {
  touched();
  stopped_ = true;
  for (const auto& [begin, end] : pages_) advise({begin, end}, MADV_DODUMP);
  pages_.clear();
}

}  // namespace arena
