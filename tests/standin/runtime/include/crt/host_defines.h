// NVIDIA's runtime headers include this file, but it ships with the compiler and not in the
// runtime's wheel. These definitions are all that host code needs.
#pragma once

#define CUDARTAPI
#define __host__
#define __device__
#define __device_builtin__
#define __cudart_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
