// The host's side of a launch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../ops.h"

namespace lab::cuda {

// Calls `function` with a value of the C++ type that `dtype` names.
template <class Function>
void with_type(Dtype dtype, Function function) {
  switch (dtype) {
    case Dtype::kFloat32: return function(float());
    case Dtype::kBfloat16: return function(__nv_bfloat16());
    case Dtype::kFloat16: return function(__half());
  }
}

// A launch returns nothing, so pass cudaGetLastError() after one.
inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// A kernel gets more than 48 KB of this only if it asks, with cudaFuncSetAttribute.
inline int shared_bytes_per_block() {
  int device, bytes;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  return bytes;
}

}  // namespace lab::cuda
