// A warpgroup's product of 64 rows with 128 rows of the weight, over one group. Each row is 128 swizzled bytes.
#pragma once

#include "ptx.cuh"
#include "shape.h"

namespace fp8::hopper {

// Thread t of warp w has rows 16w + t / 4 and 8 below it, and the two columns from 2 (t % 4) of each run of 8 columns.
// Its four values of a run are the upper row's two, and then the lower row's.
using Fragment = float[4 * kRuns];

constexpr int kSteps = 4;  // One instruction takes a quarter of a group.

// Returns the offset of a row's `chunk`th 16 bytes in a swizzled tile.
__device__ inline uint32_t swizzled(uint32_t row, uint32_t chunk) { return row * kGroup + (chunk ^ row % 8) * 16; }

// Returns the tensor cores' descriptor of a tile's `step`th quarter. Its fields count 16 bytes.
__device__ inline uint64_t descriptor(uint32_t tile, int step) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRowsApart = uint64_t{8 * kGroup / 16} << 32;
  constexpr uint32_t kOffsetBits = 0x3FFFF;  // An address also has its block's rank in the cluster.
  return kSwizzle128 | kEightRowsApart | ((tile & kOffsetBits) / 16 + step * (kGroup / kSteps / 16));
}

#define FP8_WGMMA                                                                                                  \
  "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {"                                                        \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
  "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, " \
  "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
#define FP8_FOUR(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FP8_SIXTEEN(d, i) FP8_FOUR(d, i), FP8_FOUR(d, i + 4), FP8_FOUR(d, i + 8), FP8_FOUR(d, i + 12)
#define FP8_FRAGMENT(d) FP8_SIXTEEN(d, 0), FP8_SIXTEEN(d, 16), FP8_SIXTEEN(d, 32), FP8_SIXTEEN(d, 48)

// The first step overwrites the product, and the others add to it.
__device__ inline void multiply_step(Fragment& product, uint32_t codes, uint32_t weight, int step) {
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0;" FP8_WGMMA "%64, %65, adds, 1, 1; }"
               : FP8_FRAGMENT(product)
               : "l"(descriptor(codes, step)), "l"(descriptor(weight, step)), "r"(step));
}

using CodesInRegisters = uint32_t[kSteps][4];

__device__ inline void load_codes(CodesInRegisters& codes, uint32_t tile) {
  const uint32_t row = threadIdx.x % kWarpgroup / kWarp * kWarpRows + threadIdx.x % kWarpRows;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    load_matrices(codes[step], tile + swizzled(row, 2 * step + threadIdx.x % kWarp / kWarpRows));
  }
}

__device__ inline void multiply_step(Fragment& product, const CodesInRegisters& codes, uint32_t weight, int step) {
  const uint32_t(&words)[4] = codes[step];
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %69, 0;" FP8_WGMMA "{%64, %65, %66, %67}, %68, adds, 1, 1; }"
               : FP8_FRAGMENT(product)
               : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(descriptor(weight, step)), "r"(step));
}

template <typename Codes>
__device__ void start_product(Fragment& product, const Codes& codes, uint32_t weight) {
  asm volatile("wgmma.fence.sync.aligned;" : FP8_FRAGMENT(product)::"memory");
#pragma unroll
  for (int step = 0; step < kSteps; ++step) multiply_step(product, codes, weight, step);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ inline void finish_product(Fragment& product) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : FP8_FRAGMENT(product)::"memory");
}

using Half = float[32];
#define FP8_HALF_WGMMA                                                                                             \
  "wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {"                                                         \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
  "%24, %25, %26, %27, %28, %29, %30, %31}, "
#define FP8_HALF(d) FP8_SIXTEEN(d, 0), FP8_SIXTEEN(d, 16)
__device__ inline void multiply_step(Half& product, uint32_t codes, uint32_t weight, int step) {
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %34, 0;" FP8_HALF_WGMMA "%32, %33, adds, 1, 1; }"
               : FP8_HALF(product)
               : "l"(descriptor(codes, step)), "l"(descriptor(weight, step)), "r"(step));
}
__device__ inline void multiply_step(Half& product, const CodesInRegisters& codes, uint32_t weight, int step) {
  const uint32_t(&words)[4] = codes[step];
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %37, 0;" FP8_HALF_WGMMA "{%32, %33, %34, %35}, %36, adds, 1, 1; }"
               : FP8_HALF(product)
               : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(descriptor(weight, step)), "r"(step));
}
template <typename Codes>
__device__ void start_product(Half& product, const Codes& codes, uint32_t weight) {
  asm volatile("wgmma.fence.sync.aligned;" : FP8_HALF(product)::"memory");
#pragma unroll
  for (int step = 0; step < kSteps; ++step) multiply_step(product, codes, weight, step);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kPending>
__device__ void finish_half(Half& product) {
  asm volatile("wgmma.wait_group.sync.aligned %32;" : FP8_HALF(product) : "n"(kPending) : "memory");
}

}  // namespace fp8::hopper
