#include <cassert>
#include <cmath>

#include "step.cuh"

// 1. The definition, with a thread for each row. That is few threads, and a warp's loads lie a row apart.
__global__ void thread_per_row(const float* x, float* out, int64_t rows, int64_t columns) {
  if (thread_index() >= rows) return;
  x += thread_index() * columns, out += thread_index() * columns;
  float top = -INFINITY, sum = 0;
  for (int64_t i = 0; i < columns; ++i) top = fmaxf(top, x[i]);
  for (int64_t i = 0; i < columns; ++i) sum += expf(x[i] - top);
  for (int64_t i = 0; i < columns; ++i) out[i] = expf(x[i] - top) / sum;
}

STEP(row_softmax_1) { thread_per_row<<<ceil_div(rows, kThreads), kThreads, 0, stream>>>(x, out, rows, columns); }

// Combines one value from each thread of the block, by halving their number, and gives all of them the result.
template <class Combine>
__device__ float reduce_block(float value, Combine combine) {
  __shared__ float values[kThreads];
  values[threadIdx.x] = value;
  for (int half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) values[threadIdx.x] = combine(values[threadIdx.x], values[threadIdx.x + half]);
  }
  __syncthreads();
  value = values[0];
  __syncthreads();  // Or a fast thread's next call could overwrite it first.
  return value;
}

__device__ float block_max(float value) {
  return reduce_block(value, [](float a, float b) { return fmaxf(a, b); });
}
__device__ float block_sum(float value) {
  return reduce_block(value, [](float a, float b) { return a + b; });
}

// 2. A block shares a row, so its loads are neighbours. It still reads the row three times.
__global__ void block_per_row(const float* x, float* out, int64_t columns) {
  x += blockIdx.x * columns, out += blockIdx.x * columns;
  float top = -INFINITY, sum = 0;
  for (int64_t i = threadIdx.x; i < columns; i += kThreads) top = fmaxf(top, x[i]);
  top = block_max(top);
  for (int64_t i = threadIdx.x; i < columns; i += kThreads) sum += expf(x[i] - top);
  sum = block_sum(sum);
  for (int64_t i = threadIdx.x; i < columns; i += kThreads) out[i] = expf(x[i] - top) / sum;
}

STEP(row_softmax_2) { block_per_row<<<rows, kThreads, 0, stream>>>(x, out, columns); }

// 3. The row is read once, into registers, with all of a thread's loads under way together. That limits its width.
constexpr int kHeld = 16;

__global__ void row_in_registers(const float* x, float* out, int columns) {
  x += int64_t(blockIdx.x) * columns, out += int64_t(blockIdx.x) * columns;
  float held[kHeld], top = -INFINITY, sum = 0;
  for (int n = 0, i = threadIdx.x; n < kHeld; ++n, i += kThreads) held[n] = i < columns ? x[i] : -INFINITY;
  for (float value : held) top = fmaxf(top, value);
  top = block_max(top);
  for (float& value : held) value = expf(value - top);
  for (float value : held) sum += value;
  const float scale = 1 / block_sum(sum);
  for (int n = 0, i = threadIdx.x; n < kHeld && i < columns; ++n, i += kThreads) out[i] = held[n] * scale;
}

STEP(row_softmax_3) {
  assert(columns <= kHeld * kThreads);
  row_in_registers<<<rows, kThreads, 0, stream>>>(x, out, columns);
}
