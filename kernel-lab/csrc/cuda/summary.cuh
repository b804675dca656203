// The online softmax of Milakov and Gimelshein (2018): a maximum and a sum that are gathered in one pass, in any order.
#pragma once

#include <cfloat>

#include "pack.cuh"

namespace lab::cuda {

constexpr int kWarp = 32;
constexpr int kSummaryBytes = 2 * kWarp * sizeof(float);  // the shared memory of `merge_team`

// Two instructions. __expf takes five, in order to keep results below 1e-38.
__device__ inline float fast_exp(float x) {
  x *= 1.4426950408889634f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct Summary {
  float top = -FLT_MAX;  // the maximum, but finite, since -inf minus -inf is NaN
  float sum = 0;         // of exp(x - top)

  __device__ void raise_top(float higher) {
    sum *= fast_exp(top - higher);
    top = higher;
  }

  template <class T, int kPacks>
  __device__ void add(const Pack<T> (&packs)[kPacks]) {
    float highest = top, part = 0;
    for (const Pack<T>& pack : packs) {
      for (int i = 0; i < pack.kSize; ++i) highest = fmaxf(highest, float(pack.get(i)));
    }
    raise_top(highest);
    for (const Pack<T>& pack : packs) {
      for (int i = 0; i < pack.kSize; ++i) part += fast_exp(float(pack.get(i)) - top);
    }
    sum += part;
  }
};

// Over each group of `lanes` neighbouring threads, a power of two. A shuffle reads another thread's register.
__device__ inline Summary merge_lanes(Summary s, int lanes) {
  float highest = s.top;
  for (int gap = lanes / 2; gap > 0; gap /= 2) highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, gap));
  s.raise_top(highest);
  for (int gap = lanes / 2; gap > 0; gap /= 2) s.sum += __shfl_xor_sync(~0u, s.sum, gap);
  return s;
}

// Over the threads that share a threadIdx.y, which are either part of a warp or the whole block.
__device__ inline Summary merge_team(Summary s) {
  if (blockDim.x <= kWarp) return merge_lanes(s, blockDim.x);
  __shared__ float tops[kWarp], sums[kWarp];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  s = merge_lanes(s, kWarp);
  if (lane == 0) tops[warp] = s.top, sums[warp] = s.sum;
  __syncthreads();
  return merge_lanes(lane < blockDim.x / kWarp ? Summary{tops[lane], sums[lane]} : Summary{}, kWarp);
}

}  // namespace lab::cuda
