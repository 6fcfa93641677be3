// Fills or checks many spans of device memory in one launch.
//
// Work is cut into equal tiles, so one huge span and hundreds of small ones load the GPU alike.
#include "span_batch.h"

typedef unsigned long long u64;

struct alignas(16) Quad {
  unsigned x, y, z, w;
};

__device__ inline unsigned char byte_at(u64 address, unsigned word) {
  return static_cast<unsigned char>(word >> (address % 4 * 8));
}

// Calls visit(span, address) for each aligned 16 bytes that fall to this thread.
template <class Visit>
__device__ void for_each_quad(const SpanBatch& batch, Visit visit) {
  const unsigned tiles = batch.tiles_through[batch.count - 1];
  for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    unsigned span = 0;
    for (unsigned last = batch.count - 1; span < last;) {
      const unsigned middle = (span + last) / 2;
      if (batch.tiles_through[middle] > tile) {
        last = middle;
      } else {
        span = middle + 1;
      }
    }
    const u64 index = tile - (span ? batch.tiles_through[span - 1] : 0);
    const u64 from = (batch.begin[span] & ~15ull) + index * kTileBytes;
    const u64 to = from + kTileBytes < batch.end[span] ? from + kTileBytes : batch.end[span];
    for (u64 at = from + threadIdx.x * 16ull; at < to; at += blockDim.x * 16ull) visit(span, at);
  }
}

// Spans may begin anywhere and end on multiples of 16.
extern "C" __global__ void fill_spans(const __grid_constant__ SpanBatch batch) {
  const Quad pattern = {batch.word, batch.word, batch.word, batch.word};
  for_each_quad(batch, [&](unsigned span, u64 at) {
    if (at >= batch.begin[span]) {
      *reinterpret_cast<Quad*>(at) = pattern;
      return;
    }
    for (u64 byte = batch.begin[span]; byte < at + 16; ++byte) {
      *reinterpret_cast<unsigned char*>(byte) = byte_at(byte, pattern.x);
    }
  });
}

// Lowers first_changed[i] to the first address in span i that does not hold the pattern, and
// puts the pattern back, so that one stray write is found once. Spans may begin anywhere and
// end on multiples of 16.
extern "C" __global__ void check_spans(const __grid_constant__ SpanBatch batch,
                                       u64* first_changed) {
  const unsigned word = batch.word;
  for_each_quad(batch, [&](unsigned span, u64 at) {
    const Quad seen = *reinterpret_cast<const Quad*>(at);
    if (((seen.x ^ word) | (seen.y ^ word) | (seen.z ^ word) | (seen.w ^ word)) == 0) return;
    u64 first = 0;
    for (u64 byte = at < batch.begin[span] ? batch.begin[span] : at; byte < at + 16; ++byte) {
      unsigned char* cell = reinterpret_cast<unsigned char*>(byte);
      const unsigned char expected = byte_at(byte, word);
      if (*cell == expected) continue;
      *cell = expected;
      if (!first) first = byte;
    }
    if (first) atomicMin(first_changed + span, first);
  });
}
