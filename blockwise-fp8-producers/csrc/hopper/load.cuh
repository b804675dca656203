// The two warps that fill the ring. Nothing waits for its own copies, so all stages can be in flight.
#pragma once

#include "ring.cuh"
#include "values.cuh"
#include "work.cuh"

namespace fp8::hopper {

// Returns the address of a group's scale of the weight. A column or a group past the end gets the last one's.
__device__ inline const char* weight_scale_at(const Product& p, int expert, int column, int group) {
  const Operand& scales = p.weight_scales;
  const int64_t offset = expert * scales.expert_stride + min(column, p.columns - 1) / kGroup * scales.row_stride;
  return scales.data + offset + min(group, p.groups - 1) * scales.column_stride;
}

// Starts moving the beginning of a dense product's weight to the L2, while the previous kernel ends.
template <typename K>
__device__ void prefetch_weight(const Product& p, const Maps& maps) {
  Work work;
  if (!Schedule<K>(p).next(work)) return;
  const Groups groups = groups_of(p);
  const char* scale = weight_scale_at(p, 0, work.first_column, groups.first + threadIdx.x % kWarp);
  asm volatile("prefetch.global.L2 [%0];" ::"l"(scale));
  if (!is_elected()) return;
#pragma unroll 1
  for (int group = groups.first; group < min(groups.stop, groups.first + p.tiling.prefetched_groups); ++group) {
    prefetch_box(maps.weight, {group * kGroup, work.first_column, 0});
  }
}

// A tile may have rows of the next expert, or zeros past the end. Their results are never written.
template <typename K>
__device__ void load_tiles(const Product& p, const Maps& maps, const Room& room) {
  Ring ring(p.tiling, room);
  const Groups groups = groups_of(p);
  Schedule<K> schedule(p);
  constexpr uint64_t kNormal = 0x1000000000000000, kFirst = 0x12F0000000000000;
  for (Work work; schedule.next(work);) {
    if (p.tiling.burst > 1) {
#pragma unroll 1
      for (int first = groups.first; first < groups.stop; first += p.tiling.burst) {
        const int stop = min(groups.stop, first + p.tiling.burst);
        const Ring start = ring;
#pragma unroll 1
        for (int group = first; group < stop; ++group, ring.advance()) ring.claim();
        if (!is_elected()) continue;
#pragma unroll 1
        for (int row = 0; row < K::kParts * kGroup; row += p.tiling.box_rows) {
          Ring r = start;
#pragma unroll 1
          for (int group = first; group < stop; ++group, r.advance()) {
            load_box(r.weight(0) + row * kGroup, maps.weight, {group * kGroup, work.first_column + row, work.rows.expert}, r.full(), p.tiling.evict ? kFirst : kNormal);
          }
        }
        Ring r = start;
#pragma unroll 1
        for (int group = first; group < stop; ++group, r.advance()) {
          arrive_and_expect(r.full(), room.tile_bytes);
          load_box(r.codes(), maps.codes, {group * kGroup, work.rows.first, outer_of(p, work.rows)}, r.full(), kNormal);
        }
      }
      continue;
    }
#pragma unroll 1
    for (int group = groups.first; group < groups.stop; ++group, ring.advance()) {
      ring.claim();
      if (!is_elected()) continue;
      if (p.tiling.debug & 1) {
        arrive(ring.full());
        continue;
      }
      arrive_and_expect(ring.full(), room.tile_bytes);
#pragma unroll
      for (int part = 0; part < K::kParts; ++part) {
        Corner corner{group * kGroup, work.first_column + part * kGroup, work.rows.expert};
        if (p.tiling.debug & 4) corner = {0, corner.row * p.groups + corner.column, corner.expert};
        if (!p.tiling.paired) {
          load_box(ring.weight(part), maps.weight, corner, ring.full(), p.tiling.evict ? kFirst : kNormal);
        } else if (part == rank_in_cluster()) {
          load_box_for_pair(ring.weight(part), maps.weight, corner, ring.full());
        }
      }
      load_box(ring.codes(), maps.codes, {group * kGroup, work.rows.first, outer_of(p, work.rows)}, ring.full(), kNormal);
    }
  }
  if (p.tiling.trigger == 1) let_next_kernel_start();
}

// The rows' scales are copied word by word, so any layout will do. Those of the weight pass through registers to be
// widened: each thread holds one group's, of 32 groups at a time.
template <typename K>
__device__ void load_scales(const Product& p, const Room& room) {
  const int lane = threadIdx.x % kWarp;
  Ring ring(p.tiling, room);
  const Groups groups = groups_of(p);
  Schedule<K> schedule(p);
  for (Work work; schedule.next(work);) {
    const int row = work.rows.first + lane;
    const char* scales = p.scales.data + outer_of(p, work.rows) * p.scales.expert_stride + row * p.scales.row_stride;
    float weight_scales[K::kParts];
#pragma unroll 1
    for (int group = groups.first; group < groups.stop; ++group, ring.advance()) {
      const int holder = uint32_t(group - groups.first) % kWarp;
      if (holder == 0) {
        load_values(weight_scales, p.weight_scales.type, [&](int part) {
          return weight_scale_at(p, work.rows.expert, work.first_column + part * kGroup, group + lane);
        });
      }
      const char* words = scales + (p.scales.type == Type::kFloat ? group : group >> 2) * p.scales.column_stride;
      ring.claim();
#pragma unroll
      for (int offset = 0; offset < K::kConsumers * kConsumerRows; offset += kWarp) {
        if (row + offset < work.rows.stop && !(p.tiling.debug & 32)) copy_word(ring.row_scale(lane + offset), words + offset * p.scales.row_stride);
      }
      arrive_after_words(ring.full());
      if (lane == holder) {
#pragma unroll
        for (int part = 0; part < K::kParts; ++part) store_float(ring.weight_scale(part), weight_scales[part]);
        arrive(ring.full());
      }
      __syncwarp();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace fp8::hopper
