// The steps towards the kernels in csrc/cuda, cut down to contiguous fp32. benchmarks/steps.py calls them by name.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "../csrc/ops.h"

using lab::ceil_div;

constexpr int kThreads = 256;

// All steps have one signature. A vector is one row, and only vector_add has a y.
#define STEP(name) \
  extern "C" void name(const float* x, const float* y, float* out, int64_t rows, int64_t columns, cudaStream_t stream)

__device__ inline int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
