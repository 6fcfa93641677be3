// Errors, versions, devices and contexts.
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "runtime.h"

namespace runtime {
namespace {

thread_local cudaError_t last_error;

CUresult make_current(int device) {
  CUcontext context;
  const CUresult code = primary_context(device, &context);
  return code ? code : cuCtxSetCurrent(context);
}

template <CUresult (*Describe)(CUresult, const char**)>
const char* describe(cudaError_t error) {
  const char* text;
  return Describe(CUresult(error), &text) ? "unrecognized error code" : text;
}

int unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

cudaError_t report(int code) {
  if (code && code != cudaErrorNotReady) last_error = cudaError_t(code);
  return cudaError_t(code);
}

CUresult start() {
  static const CUresult result = cuInit(0);
  return result;
}

CUresult primary_context(int device, CUcontext* context) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<int, CUcontext>();  // threads may call in during exit
  if (const CUresult code = start()) return code;
  const std::lock_guard guard(mutex);
  CUcontext& kept = contexts[device];
  const CUresult code = kept ? CUDA_SUCCESS : cuDevicePrimaryCtxRetain(&kept, device);
  *context = kept;
  return code;
}

CUresult enter() {
  CUcontext context = nullptr;
  if (const CUresult code = start()) return code;
  if (const CUresult code = cuCtxGetCurrent(&context)) return code;
  return context ? CUDA_SUCCESS : make_current(0);
}

}  // namespace runtime

using namespace runtime;

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t error) { return describe<cuGetErrorName>(error); }
const char* cudaGetErrorString(cudaError_t error) { return describe<cuGetErrorString>(error); }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return report(cuDriverGetVersion(version)); }
cudaError_t cudaGetDeviceCount(int* count) { return without_context(cuDeviceGetCount, count); }
cudaError_t cudaSetDevice(int device) { return report(make_current(device)); }
cudaError_t cudaDeviceSynchronize() { return in_context(cuCtxSynchronize); }
cudaError_t cudaProfilerStart() { return cudaSuccess; }
cudaError_t cudaProfilerStop() { return cudaSuccess; }

cudaError_t cudaGetDevice(int* device) {
  if (const CUresult code = start()) return report(code);
  *device = 0;
  const CUresult code = cuCtxGetDevice(device);
  return code == CUDA_ERROR_INVALID_CONTEXT ? cudaSuccess : report(code);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return without_context(cuDeviceGetAttribute, value, CUdevice_attribute(attribute), device);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return without_context(cuDeviceCanAccessPeer, can, device, peer);
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  CUcontext context;
  if (const CUresult code = primary_context(peer, &context)) return report(code);
  return in_context(cuCtxEnablePeerAccess, context, flags);
}

cudaError_t cudaDeviceDisablePeerAccess(int peer) {
  CUcontext context;
  if (const CUresult code = primary_context(peer, &context)) return report(code);
  return in_context(cuCtxDisablePeerAccess, context);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  cudaDeviceProp& p = *properties = {};
  if (const cudaError_t error = without_context(cuDeviceGetName, p.name, sizeof p.name, device)) {
    return error;
  }
  cuDeviceGetUuid(&p.uuid, device);
  cuDeviceTotalMem(&p.totalGlobalMem, device);
  const auto get = [&](auto& field, int attribute) {
    int value = 0;
    cuDeviceGetAttribute(&value, CUdevice_attribute(attribute), device);
    field = value;
  };
  for (int axis = 0; axis < 3; ++axis) {
    get(p.maxThreadsDim[axis], cudaDevAttrMaxBlockDimX + axis);
    get(p.maxGridSize[axis], cudaDevAttrMaxGridDimX + axis);
  }
  get(p.major, cudaDevAttrComputeCapabilityMajor);
  get(p.minor, cudaDevAttrComputeCapabilityMinor);
  get(p.warpSize, cudaDevAttrWarpSize);
  get(p.integrated, cudaDevAttrIntegrated);
  get(p.l2CacheSize, cudaDevAttrL2CacheSize);
  get(p.unifiedAddressing, cudaDevAttrUnifiedAddressing);
  get(p.multiProcessorCount, cudaDevAttrMultiProcessorCount);
  get(p.maxThreadsPerBlock, cudaDevAttrMaxThreadsPerBlock);
  get(p.maxThreadsPerMultiProcessor, cudaDevAttrMaxThreadsPerMultiProcessor);
  get(p.maxBlocksPerMultiProcessor, cudaDevAttrMaxBlocksPerMultiprocessor);
  get(p.regsPerBlock, cudaDevAttrMaxRegistersPerBlock);
  get(p.regsPerMultiprocessor, cudaDevAttrMaxRegistersPerMultiprocessor);
  get(p.sharedMemPerBlock, cudaDevAttrMaxSharedMemoryPerBlock);
  get(p.sharedMemPerBlockOptin, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  get(p.sharedMemPerMultiprocessor, cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  return cudaSuccess;
}

// PyTorch looks up its whole table of driver functions at once, and stops if one is missing. So a
// function that the driver lacks is found, and fails when called. The logging functions are the
// exception: PyTorch calls them if it finds them.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  cuGetProcAddress(name, function, version, 0, nullptr);
  if (!*function && std::strncmp(name, "cuLogs", 6) != 0) {
    *function = reinterpret_cast<void*>(unsupported);
  }
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

}  // extern "C"
