// The operators: from tensors to a backend. _checks.py explains bad arguments; the checks here only keep memory safe.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include "../csrc/ops.h"
#include "registration.h"

namespace lab {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::contiguous;
using torch::stable::new_empty;
using torch::stable::Tensor;

Dtype dtype_of(const Tensor& x) {
  if (x.scalar_type() == ScalarType::BFloat16) return Dtype::kBfloat16;
  if (x.scalar_type() == ScalarType::Half) return Dtype::kFloat16;
  STD_TORCH_CHECK(x.scalar_type() == ScalarType::Float, "x must be float32, bfloat16 or float16");
  return Dtype::kFloat32;
}

// A tensor keeps its shape when its storage is freed, as FSDP does to parameters.
void check_storage(const char* name, const Tensor& tensor) {
  int64_t bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  STD_TORCH_CHECK(bytes > 0 || tensor.numel() == 0, name, " has no values, since its storage was freed");
}

// Replaces x by a copy if its rows are not contiguous.
Matrix matrix_of(Tensor& x) {
  STD_TORCH_CHECK(x.dim() == 2, "x must have 2 dims");
  check_storage("x", x);
  if (x.size(1) > 1 && x.stride(1) != 1) x = contiguous(x);
  return {x.const_data_ptr(), x.size(0), x.size(1), x.stride(0)};
}

// Calls the backend for out's device. A kernel must go to that device's current stream, or it would race with torch's.
template <class Cpu, class Cuda, class... Arguments>
void run(const Tensor& out, Cpu on_cpu, [[maybe_unused]] Cuda on_cuda, Arguments... arguments) {
  if (out.numel() == 0) return;
  if (out.is_cpu()) return on_cpu(arguments...);
#ifdef CUDA_KERNEL
  const torch::stable::accelerator::DeviceGuard guard(out.get_device_index());
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(out.get_device_index(), &stream));
  on_cuda(arguments..., stream);
#else
  STD_TORCH_CHECK(false, "x is on a GPU, but this is the CPU build of kernel-lab");
#endif
}

// An op's function in each backend, for `run`.
#ifdef CUDA_KERNEL
#define BACKENDS(op) cpu::op, cuda::op
#else
#define BACKENDS(op) cpu::op, nullptr
#endif

Tensor vector_add(Tensor x, Tensor y) {
  STD_TORCH_CHECK(y.sizes().equals(x.sizes()), "y must have x's shape");
  STD_TORCH_CHECK(y.scalar_type() == x.scalar_type(), "y must have x's dtype");
  STD_TORCH_CHECK(y.device() == x.device(), "y must be on x's device");
  check_storage("x", x);
  check_storage("y", y);
  x = contiguous(x), y = contiguous(y);
  Tensor out = new_empty(x, x.sizes());
  run(out, BACKENDS(vector_add), dtype_of(x), x.const_data_ptr(), y.const_data_ptr(), out.data_ptr(), out.numel());
  return out;
}

Tensor row_softmax(Tensor x) {
  const Matrix matrix = matrix_of(x);
  Tensor out = new_empty(x, {matrix.rows, matrix.columns});
  run(out, BACKENDS(row_softmax), dtype_of(x), matrix, out.data_ptr());
  return out;
}

Tensor transpose(Tensor x) {
  const Matrix matrix = matrix_of(x);
  Tensor out = new_empty(x, {matrix.columns, matrix.rows});
  run(out, BACKENDS(transpose), dtype_of(x), matrix, out.data_ptr());
  return out;
}

template <class Library>
void implement(Library& library) {
  library.impl("vector_add", TORCH_BOX(&vector_add));
  library.impl("row_softmax", TORCH_BOX(&row_softmax));
  library.impl("transpose", TORCH_BOX(&transpose));
}

}  // namespace

// The build names the namespace, so that several builds can be loaded at once.
STABLE_TORCH_LIBRARY(TORCH_EXTENSION_NAME, library) {
  library.def("vector_add(Tensor x, Tensor y) -> Tensor");
  library.def("row_softmax(Tensor x) -> Tensor");
  library.def("transpose(Tensor x) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(TORCH_EXTENSION_NAME, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(TORCH_EXTENSION_NAME, CUDA, library) { implement(library); }

}  // namespace lab

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
