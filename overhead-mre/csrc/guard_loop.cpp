#include <torch/csrc/stable/accelerator.h>

#include "parts.h"

// Each turn is what an operator does: it asks for the tensor's device, and guards that unless it is the CPU.
void overhead::guard_repeatedly(AtenTensorOpaque* tensor, int64_t times) {
  for (int64_t i = 0; i < times; ++i) {
    int32_t type, index;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor, &type));
    if (type == aoti_torch_device_type_cpu()) continue;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor, &index));
    const torch::stable::accelerator::DeviceGuard guard(index);
  }
}
