// The two warps that fill the ring. Neither waits for its own copies, so all stages can be in flight.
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

// The next two start moving what a block reads first to the L2, while the previous kernel ends.
__device__ inline void prefetch_routing(const Product& p) {
  constexpr int kExpertsInLine = 128 / sizeof(int64_t);
  prefetch_line(Routing(p).address_of(lane() * kExpertsInLine));
}

template <typename B>
__device__ void prefetch_weight(const Product& p, const Maps& maps) {
  const int column = Schedule<B>(p).peek().first_column;
  const Groups groups = groups_of(p);
  prefetch_line(weight_scale_at(p, 0, column, groups.first + lane()));
  if (!is_elected()) return;
#pragma unroll 1
  for (int group = groups.first; group < min(groups.stop, groups.first + p.tiling.prefetched_groups); ++group) {
    prefetch_box(maps.weight, {group * kGroup, column, 0});
  }
}

// A tile may have rows of the next expert, or zeros past the end. Their results are never written.
template <typename B>
__device__ void load_tiles(const Product& p, const Maps& maps, const Room& room) {
  const Groups groups = groups_of(p);
  Ring ring(p.tiling, room);
  for (Schedule<B> schedule(p); !schedule.is_done();) {
    const Work work = schedule.next();
#pragma unroll 1
    for (int group = groups.first; group < groups.stop; ++group, ring.advance()) {
      ring.claim();
      if (!is_elected()) continue;
      arrive_and_expect(ring.full(), room.tile_bytes);
#pragma unroll
      for (int part = 0; part < B::kParts; ++part) {
        const Corner corner{group * kGroup, work.first_column + part * kGroup, work.rows.expert};
        if (p.tiling.paired) {
          if (part == rank_in_cluster()) load_box_for_pair(ring.weight(part), maps.weight, corner, ring.full());
        } else if (p.tiling.evicts_weight) {
          load_box_once(ring.weight(part), maps.weight, corner, ring.full());
        } else {
          load_box(ring.weight(part), maps.weight, corner, ring.full());
        }
      }
      const Corner corner{group * kGroup, work.rows.first, outer_of(p, work.rows)};
      load_box(ring.codes(), maps.codes, corner, ring.full());
    }
  }
  if (p.tiling.signals_early) let_next_kernel_start();
}

// The rows' scales are copied word by word, so any layout will do. Those of the weight pass through registers to be
// widened: each thread holds one group's, of 32 groups at a time.
template <typename B>
__device__ void load_scales(const Product& p, const Room& room) {
  const Groups groups = groups_of(p);
  Ring ring(p.tiling, room);
  for (Schedule<B> schedule(p); !schedule.is_done();) {
    const Work work = schedule.next();
    const int row = work.rows.first + lane();
    const char* scales = p.scales.data + outer_of(p, work.rows) * p.scales.expert_stride + row * p.scales.row_stride;
    float weight_scales[B::kParts];
#pragma unroll 1
    for (int group = groups.first; group < groups.stop; ++group, ring.advance()) {
      const int holder = uint32_t(group - groups.first) % kWarp;
      if (holder == 0) {
        load_values(weight_scales, p.weight_scales.type, [&](int part) {
          return weight_scale_at(p, work.rows.expert, work.first_column + part * kGroup, group + lane());
        });
      }
      const char* words = scales + (p.scales.type == Type::kFloat ? group : group >> 2) * p.scales.column_stride;
      ring.claim();
#pragma unroll
      for (int below = 0; below < B::kRows; below += kWarp) {
        const char* word = words + below * p.scales.row_stride;
        if (row + below < work.rows.stop) copy_word(ring.row_scale(lane() + below), word);
      }
      arrive_after_words(ring.full());
      if (lane() == holder) {
#pragma unroll
        for (int part = 0; part < B::kParts; ++part) store_float(ring.weight_scale(part), weight_scales[part]);
      }
      arrive_if(lane() == holder, ring.full());
    }
  }
  wait_for_words();
}

}  // namespace fp8::hopper
