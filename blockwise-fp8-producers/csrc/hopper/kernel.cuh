// The product on Hopper. A block has two consumer warpgroups, and a third whose warps have a role each.
#pragma once

#include "consume.cuh"
#include "load.cuh"

namespace fp8::hopper {

template <typename B>
__device__ void multiply(const Product& p, const Maps& maps, const Room& room) {
  enum Role { kTiles, kScales, kFirstClearer };
  constexpr int kClearers = kWarpgroupWarps - kFirstClearer;
  // A block starts with 80 registers a thread if two share a multiprocessor, and otherwise with 168.
  constexpr int kLoaderRegisters = B::kIsFlat ? 48 : 40;
  constexpr int kConsumerRegisters = B::kIsFlat ? 96 : 232;

  // The shuffle tells the compiler that the whole warp has this number, and so takes the same branches.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int role = warp - kConsumerWarps;
  if (threadIdx.x == 0) Ring(p.tiling, room).init();
  if (role == kTiles) {
    prefetch_map(maps.weight);
    prefetch_map(maps.codes);
  }
  if (role == kFirstClearer && B::kIsDense) prefetch_weight<B>(p, maps);
  if (role == kFirstClearer && !B::kIsDense) prefetch_routing(p);
  __syncthreads();
  if (p.tiling.paired) meet_cluster();

  if (role < 0) {
    grow_registers<kConsumerRegisters>();
    Consumer<B>(p, room, warp).run(maps);
  } else {
    shrink_registers<kLoaderRegisters>();
    if (role == kTiles) {
      load_tiles<B>(p, maps, room);
    } else if (role == kScales) {
      load_scales<B>(p, room);
    } else if (!B::kIsDense) {
      wait_for_previous_kernel();
      clear_idle_rows(p, blockIdx.x * kClearers + role - kFirstClearer, gridDim.x * kClearers);
    }
    if (cluster_of(p.tiling) > 1) meet_cluster();
  }
}

}  // namespace fp8::hopper
