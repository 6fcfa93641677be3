// cuBLAS and cuDNN: the calls whose outputs PyTorch reads. The build makes the rest succeed.
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace {

using P = void*;  // an argument that is not read

constexpr std::size_t kConvolutionWorkspace = 8 << 20;
constexpr std::size_t kHeuristicResultBytes = 96;

// cudnnConvolutionFwdAlgoPerf_t and its two siblings.
struct Performance {
  int algorithm, status;
  float milliseconds;
  std::size_t workspace;
  int rest[5];
};

template <class T>
int give(T* result, T value) {
  *result = value;
  return 0;
}

// Handles differ, because PyTorch keeps a workspace for each.
int create(std::uintptr_t* handle) {
  static std::atomic<std::uintptr_t> last = 0x5300'0000'0000;
  return give<std::uintptr_t>(handle, last += 16);
}

int one_algorithm(int* found, Performance* results) {
  *results = {1, 0, 1, kConvolutionWorkspace};
  return give(found, 1);
}

}  // namespace

#define CREATES(name) \
  int name(std::uintptr_t* handle) { return create(handle); }

// These are cuDNN's version 7 calls, which TORCH_CUDNN_V8_API_DISABLED selects.
#define CONVOLUTION(pass)                                                                    \
  int cudnnGetConvolution##pass##Algorithm_v7(P, P, P, P, P, int, int* found,                \
                                              Performance* results) {                        \
    return one_algorithm(found, results);                                                    \
  }                                                                                          \
  int cudnnFindConvolution##pass##AlgorithmEx(P, P, P, P, P, P, P, P, int, int* found,       \
                                              Performance* results) {                        \
    return one_algorithm(found, results);                                                    \
  }                                                                                          \
  int cudnnGetConvolution##pass##WorkspaceSize(P, P, P, P, P, int, std::size_t* workspace) { \
    return give(workspace, kConvolutionWorkspace);                                           \
  }

extern "C" {

CREATES(cublasCreate_v2)
CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatmulPreferenceCreate)
CREATES(cublasLtMatrixLayoutCreate)
CREATES(cudnnCreate)
CREATES(cudnnCreateConvolutionDescriptor)
CREATES(cudnnCreateFilterDescriptor)
CREATES(cudnnCreateTensorDescriptor)

CONVOLUTION(Forward)
CONVOLUTION(BackwardData)
CONVOLUTION(BackwardFilter)

int cublasGetMathMode(P, int* mode) { return give(mode, 0); }
int cublasGetPointerMode_v2(P, int* mode) { return give(mode, 0); }

int cublasLtMatmulAlgoGetHeuristic(P, P, P, P, P, P, P, int, void* results, int* found) {
  std::memset(results, 0, kHeuristicResultBytes);
  return give(found, 1);
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(P, P, P, P, P, P, P, P,
                                                             std::size_t* bytes) {
  return give<std::size_t>(bytes, 0);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(P, P, P, P, P, P, P, P, P, P,
                                                      std::size_t* bytes) {
  return give<std::size_t>(bytes, 0);
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(P, P, P, P, P, std::size_t* bytes) {
  return give<std::size_t>(bytes, 0);
}

}  // extern "C"
