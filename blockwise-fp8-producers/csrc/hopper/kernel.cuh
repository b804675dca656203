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
  float upper, lower;
#pragma unroll
  for (int part = 0; part < K::kParts; ++part) {
    // Style 4 takes turns at the tensor cores.
    if constexpr (K::kStyle == 4 && K::kConsumers == 2) asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory");
    start_product(product, tile, ring.weight(part));
    if constexpr (K::kStyle == 4 && K::kConsumers == 2) asm volatile("bar.arrive %0, 256;" ::"r"(2 - consumer) : "memory");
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

// Styles 1 and 2 drain at the end of each group, and style 3 goes on into the next.
template <typename K, bool kGoesOn>
__device__ void add_halves(Fragment (&sums)[K::kParts], Half (&products)[2], const Product& p, const Ring& ring, int consumer, int group) {
  constexpr int kUnits = 2 * K::kParts;
  const uint32_t tile = ring.codes() + consumer * kConsumerRows * kGroup;
  const uint32_t row = threadIdx.x / kWarp * kWarpRows + threadIdx.x % kWarp / 4;
  CodesInRegisters codes;
  const auto start = [&](int unit) {
    if constexpr (K::kStyle == 2) start_product(products[unit % 2], codes, ring.weight(0) + unit * kPartBytes / 2);
    else start_product(products[unit % 2], tile, ring.weight(0) + unit * kPartBytes / 2);
  };
  if constexpr (K::kStyle != 3) {
    ring.take();
    if constexpr (K::kStyle == 2) load_codes(codes, tile);
    start(0);
  }
  float upper = load_float(ring.row_scale(row));
  float lower = load_float(ring.row_scale(row + 8));
  if (p.scales.type == Type::kInt32) {
    upper = unpacked(upper, group);
    lower = unpacked(lower, group);
  }
  float factors[2];
#pragma unroll
  for (int unit = 0; unit < kUnits; ++unit) {
    if (unit % 2 == 0) {
      const float weight_scale = load_float(ring.weight_scale(unit / 2));
      factors[0] = upper * weight_scale;
      factors[1] = lower * weight_scale;
    }
    if (unit + 1 < kUnits) {
      start(unit + 1);
      finish_half<1>(products[unit % 2]);
    } else {
      if constexpr (kGoesOn) {
        Ring next = ring;
        next.advance();
        next.take();
        start_product(products[0], next.codes() + consumer * kConsumerRows * kGroup, next.weight(0));
      }
      finish_half<kGoesOn>(products[1]);
      ring.release();
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      float& sum = sums[unit / 2][unit % 2 * 32 + i];
      sum = fmaf(products[unit % 2][i], factors[i / 2 % 2], sum);
    }
  }
}

__device__ inline void mark(const Product& p, int slot) {
  if (!p.tiling.trace || threadIdx.x) return;
  uint64_t time;
  uint32_t sm;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  uint64_t* record = reinterpret_cast<uint64_t*>(p.tiling.trace) + ((uint64_t(p.weight_codes.data) >> 21) % 61 * 512 + blockIdx.x % 512) * 8;
  record[slot] = time;
  if (slot == 0) record[7] = sm;
  if (slot == 1) record[5] = clock64();
  if (slot == 3) record[6] = clock64();
}

template <typename K>
__device__ void consume(const Product& p, const Maps& maps, const Room& room, int consumer) {
  Ring ring(p.tiling, room);
  const Groups groups = groups_of(p);
  Schedule<K> schedule(p);
  Fragment product;
  Half products[2];
  if (K::kStyle == 4 && K::kConsumers == 2 && consumer == 1) asm volatile("bar.arrive 1, 256;" ::: "memory");
  if (p.tiling.trace) {
    ring.take();
    mark(p, 2);
  }
  for (Work work; schedule.next(work);) {
    const bool has_rows = work.rows.first + consumer * kConsumerRows < work.rows.stop;
    Fragment sums[K::kParts] = {};
    if ((has_rows || K::kStyle == 4) && !(p.tiling.debug & 2)) {
      if constexpr (K::kStyle == 3) {
        ring.take();
        start_product(products[0], ring.codes() + consumer * kConsumerRows * kGroup, ring.weight(0));
      }
#pragma unroll 1
      for (int group = groups.first; group < groups.stop - (K::kStyle == 3); ++group, ring.advance()) {
        if constexpr (K::kStyle % 4 == 0) add_group<K>(sums, product, p, ring, consumer, group);
        else add_halves<K, K::kStyle == 3>(sums, products, p, ring, consumer, group);
      }
      if constexpr (K::kStyle == 3) {
        add_halves<K, false>(sums, products, p, ring, consumer, groups.stop - 1);
        ring.advance();
      }
    } else {
#pragma unroll 1
      for (int group = groups.first; group < groups.stop; ++group, ring.advance()) {
        ring.take();
        ring.release();
      }
    }
    mark(p, 3);
    if (p.tiling.debug & 16 && p.tiling.splits == 1) continue;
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
  mark(p, 0);
  wait_for_previous_kernel();
  mark(p, 1);
  if (p.tiling.trigger == 0) let_next_kernel_start();

  if (role < 0) {
    grow_registers<kConsumerRegisters>();
    consume<K>(p, maps, room, warp / (kWarpgroup / kWarp));
    mark(p, 4);
  } else {
    shrink_registers<kLoaderRegisters>();
    if (role == kTiles) {
      load_tiles<K>(p, maps, room);
    } else if (role == kScales) {
      load_scales<K>(p, room);
    } else if (!K::kIsDense && !(p.tiling.debug & 8)) {
      clear_idle_rows(p, blockIdx.x * kClearers + role - kFirstClearer, gridDim.x * kClearers);
    }
    if (cluster_of(p.tiling) > 1) meet_cluster();
  }
}

}  // namespace fp8::hopper
