// What the parts of the stand-in libcudart.so.13 share.
//
// Most runtime calls are one driver call, made in the current device's primary context. The two
// libraries use the same numbers for errors, flags and attributes, and the same handles.
#pragma once

// The runtime's header declares device-side functions too, unless this is defined.
#define __CUDA_DEVICE_RUNTIME_API_H__
#include <cuda.h>
#include <cuda_runtime_api.h>

namespace runtime {

// Returns the code, and keeps an error for cudaGetLastError.
cudaError_t report(int code);
// Starts the driver, once.
CUresult start();
// Gives a device's primary context, which is retained for the rest of the process.
CUresult primary_context(int device, CUcontext* context);
// Starts the driver, and makes device 0 current if this thread has no context.
CUresult enter();

template <class Function, class... Args>
cudaError_t in_context(Function function, Args... args) {
  const CUresult code = enter();
  return report(code ? code : function(args...));
}

// For calls that must not create a context.
template <class Function, class... Args>
cudaError_t without_context(Function function, Args... args) {
  const CUresult code = start();
  return report(code ? code : function(args...));
}

inline CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
inline CUdeviceptr* address_out(void** pointer) { return reinterpret_cast<CUdeviceptr*>(pointer); }

}  // namespace runtime
