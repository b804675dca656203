// Two operators that compute nothing, so that all their time is the cost of calling them.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "../csrc/parts.h"
#include "registration.h"

namespace overhead {
namespace {

using torch::stable::Tensor;
using torch::stable::accelerator::DeviceGuard;

// The bits of `parts`, which are `Part` in Python.
enum Part : int64_t { kGuard = 1, kStream = 2, kAllocate = 4, kLaunch = 8, kAll = 15 };

// No other type reaches Python as the same exception on every release of torch.
[[noreturn]] void refuse(const std::string& complaint) { throw std::runtime_error(complaint); }

void check_parts(const Tensor& tensor, int64_t parts) {
  if (parts & ~kAll) refuse("parts must be a combination of Part's flags, got " + std::to_string(parts));
  if (!(parts & (kStream | kLaunch))) return;
  if (!tensor.is_cuda()) {
    const std::string place = tensor.is_cpu() ? "cpu" : "a device other than CUDA";
    refuse("tensor must be on a GPU for STREAM and LAUNCH, got " + place);
  }
  if (parts & kLaunch && !(parts & kGuard && parts & kStream)) refuse("parts has LAUNCH without GUARD and STREAM");
#ifndef CUDA_KERNEL
  refuse("parts has STREAM or LAUNCH, but this is the CPU build of overhead-mre");
#endif
}

// `torch::stable::new_empty` would add a second, boxed trip through the dispatcher.
Tensor allocate_like(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t axis = sizes.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * std::max<int64_t>(sizes[axis - 1], 1);
  }
  int32_t dtype, device_type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device_type));
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype, device_type,
                                                  tensor.get_device_index(), &handle));
  return Tensor(handle);
}

void guard_loop(Tensor tensor, int64_t inner_loops) {
  if (inner_loops < 0) refuse("inner_loops must not be negative, got " + std::to_string(inner_loops));
  guard_repeatedly(tensor.get(), inner_loops);
}

// What every CUDA operator does around its kernel. One schema serves all choices, so only the chosen parts differ.
std::optional<Tensor> empty_call(Tensor tensor, int64_t parts) {
  check_parts(tensor, parts);
  std::optional<DeviceGuard> guard;
  if (parts & kGuard && !tensor.is_cpu()) guard.emplace(tensor.get_device_index());
  std::optional<Tensor> out;
  if (parts & kAllocate) out = allocate_like(tensor);
#ifdef CUDA_KERNEL
  void* stream = nullptr;
  if (parts & kStream) TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(tensor.get_device_index(), &stream));
  if (parts & kLaunch) {
    const char* error = launch_empty_kernel(tensor.const_data_ptr(), out ? out->data_ptr() : nullptr, stream);
    STD_TORCH_CHECK(!error, "cannot launch the empty kernel: ", error);
  }
#endif
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY(TORCH_EXTENSION_NAME, library) {
  library.def("guard_loop(Tensor tensor, int inner_loops) -> ()");
  library.def("empty_call(Tensor tensor, int parts) -> Tensor?");
}

STABLE_TORCH_LIBRARY_IMPL(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, library) {
  library.impl("guard_loop", TORCH_BOX(&guard_loop));
  library.impl("empty_call", TORCH_BOX(&empty_call));
}

}  // namespace overhead

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
