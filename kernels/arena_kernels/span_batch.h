// The argument of both kernels, shared with the native code that launches them.
//
// A batch travels by value in the launch parameters, so there is no staging buffer whose
// lifetime would need an event. NVRTC has no standard headers, hence the built-in types.
#pragma once

enum : unsigned {
  kSpansPerLaunch = 200,  // keeps the parameters under CUDA's 4 KiB limit
  kThreadsPerBlock = 256,
  kTileBytes = 16384,  // what one thread block covers at a time
};

// Span i covers [begin[i], end[i]). Its tiles are counted from begin[i] rounded down to 16
// bytes, and tiles_through[i] is the number of tiles in spans 0 to i.
struct SpanBatch {
  unsigned long long begin[kSpansPerLaunch];
  unsigned long long end[kSpansPerLaunch];
  unsigned tiles_through[kSpansPerLaunch];
  unsigned count;
  unsigned word;  // the pattern, repeating at every address that is a multiple of 4
};
