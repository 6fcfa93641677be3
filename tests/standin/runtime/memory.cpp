// Allocation, copies, and sharing between processes.
#include "runtime.h"

using namespace runtime;

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t size) {
  *pointer = nullptr;
  return size ? in_context(cuMemAlloc, address_out(pointer), size) : cudaSuccess;
}

cudaError_t cudaFree(void* pointer) { return in_context(cuMemFree, address(pointer)); }

cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t stream) {
  return in_context(cuMemAllocAsync, address_out(pointer), size, stream);
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  return in_context(cuMemFreeAsync, address(pointer), stream);
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  return in_context(cuMemHostAlloc, pointer, size, flags);
}

cudaError_t cudaFreeHost(void* pointer) { return in_context(cuMemFreeHost, pointer); }

// Registered memory goes on being treated as pageable.
cudaError_t cudaHostRegister(void*, size_t, unsigned) { return cudaSuccess; }
cudaError_t cudaHostUnregister(void*) { return cudaSuccess; }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return in_context(cuMemGetInfo, free, total);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  cudaPointerAttributes& a = *attributes = {};
  if (const CUresult code = start()) return report(code);
  a.device = cudaInvalidDeviceId;
  if (cuPointerGetAttribute(&a.type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address(pointer))) {
    return cudaSuccess;  // pageable memory
  }
  cuPointerGetAttribute(&a.device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address(pointer));
  a.devicePointer = const_cast<void*>(pointer);
  if (a.type == cudaMemoryTypeHost) a.hostPointer = a.devicePointer;
  return cudaSuccess;
}

// ---- Copies and memsets

cudaError_t cudaMemset(void* pointer, int value, size_t size) {
  return in_context(cuMemsetD8, address(pointer), value, size);
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t size, cudaStream_t stream) {
  return in_context(cuMemsetD8Async, address(pointer), value, size, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  return in_context(cuMemcpy, address(to), address(from), size);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  return in_context(cuMemcpyAsync, address(to), address(from), size, stream);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind, cudaStream_t stream) {
  for (size_t row = 0; row < height; ++row) {
    const CUdeviceptr target = address(to) + row * to_pitch;
    const CUdeviceptr source = address(from) + row * from_pitch;
    if (const cudaError_t error = in_context(cuMemcpyAsync, target, source, width, stream)) {
      return error;
    }
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t size, cudaStream_t stream) {
  CUcontext target, source;
  if (const CUresult code = primary_context(to_device, &target)) return report(code);
  if (const CUresult code = primary_context(from_device, &source)) return report(code);
  return in_context(cuMemcpyPeerAsync, address(to), target, address(from), source, size, stream);
}

cudaError_t cudaMemcpyPeer(void* to, int to_device, const void* from, int from_device,
                           size_t size) {
  return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, cudaStreamLegacy);
}

// ---- Sharing

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  return in_context(cuIpcGetMemHandle, reinterpret_cast<CUipcMemHandle*>(handle), address(pointer));
}

cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned flags) {
  return in_context(cuIpcOpenMemHandle, address_out(pointer),
                    reinterpret_cast<CUipcMemHandle&>(handle), flags);
}

cudaError_t cudaIpcCloseMemHandle(void* pointer) {
  return in_context(cuIpcCloseMemHandle, address(pointer));
}

// Exporting an event waits for it, so the importer's event can be a fresh one.
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  *handle = {};
  return in_context(cuEventSynchronize, event);
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t) {
  return in_context(cuEventCreate, event, CU_EVENT_DISABLE_TIMING);
}

}  // extern "C"
