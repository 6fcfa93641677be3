#include "heap/captures.h"

namespace arena {

CaptureId Captures::begin() {
  const HeapLock lock(heap_);
  heap_.recycler.collect(true);
  return heap_.pool.begin_capture();
}

void Captures::end() {
  const HeapLock lock(heap_);
  heap_.pool.end_capture();
}

CaptureId Captures::create() {
  const HeapLock lock(heap_);
  return heap_.pool.new_capture();
}

void Captures::expect(CaptureId id, Stream stream) {
  const HeapLock lock(heap_);
  heap_.pool.expect_capture(id, stream);
}

void Captures::release(CaptureId id) {
  const HeapLock lock(heap_);
  if (!heap_.usable()) return;
  heap_.pool.release_capture(id);
  heap_.recycler.collect(false);
}

std::vector<u64> Captures::take_skipped() {
  const HeapLock lock(heap_);
  return heap_.pool.take_skipped();
}

}  // namespace arena
