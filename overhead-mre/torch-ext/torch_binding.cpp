// Two operators that compute nothing, so that all their time is the cost of calling them.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>
#ifdef CUDA_KERNEL
#include <c10/cuda/CUDAStream.h>
#endif

#include <optional>

#include "../csrc/parts.h"
#include "registration.h"

namespace overhead {
namespace {

// The bits of `parts`, which are `Part` in Python.
enum Part : int64_t { kGuard = 1, kStream = 2, kAllocate = 4, kLaunch = 8, kAll = 15 };

void guard_loop(const at::Tensor& tensor, int64_t inner_loops) {
  TORCH_CHECK_VALUE(inner_loops >= 0, "inner_loops must not be negative, got ", inner_loops);
  guard_repeatedly(tensor.device(), inner_loops);
}

// What every CUDA operator does around its kernel. One schema serves all choices, so only the chosen parts differ.
std::optional<at::Tensor> empty_call(const at::Tensor& tensor, int64_t parts) {
  TORCH_CHECK_VALUE((parts & ~kAll) == 0, "parts must be a combination of Part's flags, got ", parts);
  const bool on_gpu = parts & (kStream | kLaunch);
  TORCH_CHECK_VALUE(!on_gpu || tensor.is_cuda(), "tensor must be on a GPU for STREAM and LAUNCH, got ",
                    tensor.device());
  TORCH_CHECK_VALUE(!(parts & kLaunch) || (parts & kGuard && parts & kStream),
                    "parts has LAUNCH without GUARD and STREAM");

  c10::OptionalDeviceGuard guard;
  if (parts & kGuard) guard.reset_device(tensor.device());
  std::optional<at::Tensor> out;
  if (parts & kAllocate) out = at::empty(tensor.sizes(), tensor.options());
#ifdef CUDA_KERNEL
  void* stream = parts & kStream ? c10::cuda::getCurrentCUDAStream(tensor.get_device()).stream() : nullptr;
  if (parts & kLaunch) {
    const char* error = launch_empty_kernel(tensor.const_data_ptr(), out ? out->data_ptr() : nullptr, stream);
    TORCH_CHECK(!error, "cannot launch the empty kernel: ", error);
  }
#else
  TORCH_CHECK_VALUE(!on_gpu, "parts has STREAM or LAUNCH, but this is the CPU build of overhead-mre");
#endif
  return out;
}

}  // namespace

TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, library) {
  library.def("guard_loop(Tensor tensor, int inner_loops) -> ()");
  library.def("empty_call(Tensor tensor, int parts) -> Tensor?");
  library.impl("guard_loop", c10::DispatchKey::CompositeExplicitAutograd, &guard_loop);
  library.impl("empty_call", c10::DispatchKey::CompositeExplicitAutograd, &empty_call);
}

}  // namespace overhead

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
