#include <cuda_runtime.h>

#include "parts.h"

static __global__ void empty_kernel(const void*, void*) {}

const char* overhead::launch_empty_kernel(const void* input, void* output, void* stream) {
  empty_kernel<<<1, 32, 0, cudaStream_t(stream)>>>(input, output);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
