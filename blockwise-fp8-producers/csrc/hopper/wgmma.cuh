// A warpgroup's product of 64 rows with 64 or 128 rows of the weight, over one group. A row is 128 swizzled bytes.
#pragma once

#include "shape.h"

namespace fp8::hopper {

// Thread t of warp w has the rows 16w + t / 4 and 8 below it. In each run of 8 columns, it has two from 2 (t % 4) on.
struct Run {
  float2 upper;
  float2 lower;
};

__device__ inline Run operator+(Run a, Run b) {
  return {{a.upper.x + b.upper.x, a.upper.y + b.upper.y}, {a.lower.x + b.lower.x, a.lower.y + b.lower.y}};
}

constexpr int kRunColumns = 8;

template <typename B>
using Fragment = Run[B::kWidth / kRunColumns];

// Returns the tensor cores' descriptor of a tile. Its fields count 16 bytes.
__device__ inline uint64_t descriptor(uint32_t tile, int first_byte) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRowsApart = uint64_t{8 * kGroup / 16} << 32;
  constexpr uint32_t kOffsetBits = 0x3FFFF;  // An address also has its block's rank in the cluster.
  return kSwizzle128 | kEightRowsApart | ((tile & kOffsetBits) / 16 + first_byte / 16);
}

#define FP8_RUN(run) "+f"(run.upper.x), "+f"(run.upper.y), "+f"(run.lower.x), "+f"(run.lower.y)
#define FP8_FOUR_RUNS(runs, i) FP8_RUN(runs[i]), FP8_RUN(runs[i + 1]), FP8_RUN(runs[i + 2]), FP8_RUN(runs[i + 3])
#define FP8_FIRST_32                                                       \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"

// Each of the next two takes 32 bytes of the rows.
__device__ inline void multiply_step(Run (&product)[8], uint64_t codes, uint64_t weight, int adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %34, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {" FP8_FIRST_32 "}, %32, %33, adds, 1, 1; }"
      : FP8_FOUR_RUNS(product, 0), FP8_FOUR_RUNS(product, 4)
      : "l"(codes), "l"(weight), "r"(adds));
}

__device__ inline void multiply_step(Run (&product)[16], uint64_t codes, uint64_t weight, int adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %66, 0;"
      "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" FP8_FIRST_32
      ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
      ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, %64, %65, adds, 1, 1; }"
      : FP8_FOUR_RUNS(product, 0), FP8_FOUR_RUNS(product, 4), FP8_FOUR_RUNS(product, 8), FP8_FOUR_RUNS(product, 12)
      : "l"(codes), "l"(weight), "r"(adds));
}

// Keeps the compiler from moving a use of these registers past this point.
template <int kRuns>
__device__ void pin(Run (&product)[kRuns]) {
#pragma unroll
  for (Run& run : product) asm volatile("" : FP8_RUN(run));
}

template <int kRuns>
__device__ void start_product(Run (&product)[kRuns], uint32_t codes, uint32_t weight) {
  pin(product);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int byte = 0; byte < kGroup; byte += 32) {
    multiply_step(product, descriptor(codes, byte), descriptor(weight, byte), byte > 0);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for a product, after which `kLater` more have been started.
template <int kLater, int kRuns>
__device__ void finish_product(Run (&product)[kRuns]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  pin(product);
}

}  // namespace fp8::hopper
