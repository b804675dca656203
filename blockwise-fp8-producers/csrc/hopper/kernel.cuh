// The product on Hopper. A block has one or two consumer warpgroups, and then one whose warps load and clear.
//
// A consumer multiplies one group of one part at a time, waits, and adds the scaled product to its fp32 sums. The tensor
// cores work for the other consumer meanwhile, or for another block.
#pragma once

#include "load.cuh"
#include "write.cuh"

namespace fp8::hopper {

template <typename K>
__device__ void add_group(Fragment (&sums)[K::kParts], Fragment& product, const Product& p, const Ring& ring, int consumer, int group) {
  const uint32_t tile = ring.codes() + consumer * kConsumerRows * kGroup;
  const uint32_t row = threadIdx.x / kWarp * kWarpRows + threadIdx.x % kWarp / 4;
  ring.take();
  CodesInRegisters codes;
  if constexpr (K::kInRegisters) load_codes(codes, tile);
  float upper, lower;
#pragma unroll
  for (int part = 0; part < K::kParts; ++part) {
    if constexpr (K::kInRegisters) start_product(product, codes, ring.weight(part));
    else start_product(product, tile, ring.weight(part));
    const float weight_scale = load_float(ring.weight_scale(part));
    if (part == 0) {
      upper = load_float(ring.row_scale(row));
      lower = load_float(ring.row_scale(row + 8));
      if (p.scales.type == Type::kInt32) {
        upper = unpacked(upper, group);
        lower = unpacked(lower, group);
      }
    }
    const float factors[] = {upper * weight_scale, lower * weight_scale};
    finish_product(product);
    if (part == K::kParts - 1) ring.release();
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) sums[part][i] = fmaf(product[i], factors[i / 2 % 2], sums[part][i]);
  }
}

template <typename K>
__device__ void consume(const Product& p, const Maps& maps, const Room& room, int consumer) {
  Ring ring(p.tiling, room);
  const Groups groups = groups_of(p);
  Schedule<K> schedule(p);
  Fragment product;
  for (Work work; schedule.next(work);) {
    const bool has_rows = work.rows.first + consumer * kConsumerRows < work.rows.stop;
    Fragment sums[K::kParts] = {};
    if (has_rows) {
#pragma unroll 1
      for (int group = groups.first; group < groups.stop; ++group, ring.advance()) {
        add_group<K>(sums, product, p, ring, consumer, group);
      }
    } else {
#pragma unroll 1
      for (int group = groups.first; group < groups.stop; ++group, ring.advance()) {
        ring.take();
        ring.release();
      }
    }
    if (p.tiling.trigger == 2) let_next_kernel_start();
    if (K::kIsDense && K::kParts == 1 && p.tiling.splits > 1) return merge<K>(sums[0], p, room, work);
    if (first_row_of_warp(work) >= work.rows.stop) continue;
#pragma unroll
    for (int part = 0; part < K::kParts; ++part) write<K>(sums[part], p, maps, work, part);
  }
  wait_for_boxes<0>();
  if (p.tiling.paired) meet_cluster();  // A block must outlive its partner's signals.
}

template <typename K>
__device__ void multiply(const Product& p, const Maps& maps, const Room& room) {
  enum Role { kTiles, kScales, kFirstClearer };
  constexpr int kClearers = kWarpgroup / kWarp - kFirstClearer;
  // A multiprocessor's 65,536 registers go to one block with two consumers, or to two with one.
  constexpr int kLoaderRegisters = 40;
  constexpr int kConsumerRegisters = K::kConsumers == 2 ? 232 : 216;

  const int warp = warp_in_block();
  const int role = warp - K::kConsumers * (kWarpgroup / kWarp);
  if (threadIdx.x == 0) Ring(p.tiling, room).init();
  if (role == kTiles) {
    prefetch_map(maps.weight);
    prefetch_map(maps.codes);
  }
  if (K::kIsDense && role == kFirstClearer && p.tiling.prefetched_groups) prefetch_weight<K>(p, maps);
  __syncthreads();
  if (p.tiling.paired) meet_cluster();
  wait_for_previous_kernel();
  if (p.tiling.trigger == 0) let_next_kernel_start();

  if (role < 0) {
    grow_registers<kConsumerRegisters>();
    consume<K>(p, maps, room, warp / (kWarpgroup / kWarp));
  } else {
    shrink_registers<kLoaderRegisters>();
    if (role == kTiles) {
      load_tiles<K>(p, maps, room);
    } else if (role == kScales) {
      load_scales<K>(p, room);
    } else if (!K::kIsDense) {
      clear_idle_rows(p, blockIdx.x * kClearers + role - kFirstClearer, gridDim.x * kClearers);
    }
    if (cluster_of(p.tiling) > 1) meet_cluster();
  }
}

}  // namespace fp8::hopper
