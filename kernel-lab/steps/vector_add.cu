#include "step.cuh"

// 1. As on a CPU, each thread has a stretch of its own. So the 32 loads of a warp go to 32 different cache lines.
constexpr int kStretch = 32;

__global__ void add_stretches(const float* x, const float* y, float* out, int64_t length) {
  const int64_t first = thread_index() * kStretch;
  for (int64_t i = first; i < min(first + kStretch, length); ++i) out[i] = x[i] + y[i];
}

STEP(vector_add_1) {
  add_stretches<<<ceil_div(columns, kThreads * kStretch), kThreads, 0, stream>>>(x, y, out, columns);
}

// 2. Neighbouring threads take neighbouring elements, and a warp's loads become one. But each thread has only 8 bytes
// on their way, and a GPU full of such threads does not quite fill the bus.
__global__ void add_elements(const float* x, const float* y, float* out, int64_t length) {
  const int64_t i = thread_index();
  if (i < length) out[i] = x[i] + y[i];
}

STEP(vector_add_2) { add_elements<<<ceil_div(columns, kThreads), kThreads, 0, stream>>>(x, y, out, columns); }
