// A thread's body that makes and frees 100 CUDA tensors through PyTorch's stable C interface.
#include <cstdint>

extern "C" {

std::int32_t aoti_torch_device_type_cuda();
std::int32_t aoti_torch_dtype_uint8();
std::int32_t aoti_torch_delete_tensor_object(void* tensor);
std::int32_t aoti_torch_empty_strided(std::int64_t dimensions, const std::int64_t* sizes,
                                      const std::int64_t* strides, std::int32_t dtype,
                                      std::int32_t device_type, std::int32_t device, void** tensor);

void* churn(void*) {
  const std::int64_t size = 1024, stride = 1;
  for (int i = 0; i < 100; ++i) {
    void* tensor;
    if (aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(),
                                 aoti_torch_device_type_cuda(), 0, &tensor) == 0) {
      aoti_torch_delete_tensor_object(tensor);
    }
  }
  return nullptr;
}
}
