// The two warpgroups that multiply.
//
// A consumer multiplies one group of one part, waits, and adds the scaled product to its fp32 sums. The tensor cores
// work for the other consumer meanwhile.
#pragma once

#include "merge.cuh"

namespace fp8::hopper {

template <typename B>
class Consumer {
 public:
  __device__ Consumer(const Product& p, const Room& room, int warp)
      : p_(p),
        room_(room),
        ring_(p.tiling, room),
        warp_(warp),
        first_row_(B::kIsFlat ? 0 : warp / kWarpgroupWarps * kConsumerRows),
        first_column_(B::kIsFlat ? warp / kWarpgroupWarps * B::kWidth : 0),
        warp_row_(first_row_ + warp % kWarpgroupWarps * kWarpRows) {}

  __device__ void run(const Maps& maps) {
    const Groups groups = groups_of(p_);
    for (Schedule<B> schedule(p_); !schedule.is_done();) {
      const Work work = schedule.next();
      const int rows = work.rows.stop - work.rows.first;
      Fragment<B> sums[B::kParts] = {};
      if (B::kIsFlat || first_row_ < rows) {
        add_groups(sums, groups);
      } else {
        skip(groups);
      }
      // Blocks that started sooner would take the room of ours, and prefetch while the memory is still busy.
      if (schedule.is_done()) let_next_kernel_start();
      if constexpr (B::kIsDense && B::kParts == 1) {
        if (p_.tiling.splits > 1) return merge<B>(sums[0], p_, room_, patch_of(work, 0), rows);
      }
      // With a loop here, CUDA 12.6 would keep the sums in local memory.
      write<B>(sums[0], p_, maps, patch_of(work, 0), warp_);
      if constexpr (B::kParts == 2) write<B>(sums[1], p_, maps, patch_of(work, 1), warp_);
    }
    wait_for_boxes<0>();
    if (p_.tiling.paired) meet_cluster();  // A block must outlive its partner's signals.
  }

 private:
  __device__ Patch patch_of(const Work& work, int part) const {
    const int row = work.rows.first + warp_row_;
    return {{work.first_column + part * kGroup + first_column_, row, outer_of(p_, work.rows)}, work.rows.stop - row};
  }

  __device__ void skip(Groups groups) {
#pragma unroll 1
    for (int group = groups.first; group < groups.stop; ++group, ring_.advance()) {
      ring_.take();
      ring_.release();
    }
  }

  __device__ void add_groups(Fragment<B> (&sums)[B::kParts], Groups groups) {
    int group = groups.first;
    if constexpr (!B::kIsFlat && B::kParts == 1) {
#pragma unroll 1
      for (; group + 1 < groups.stop; group += 2) add_two_groups(sums[0], group);
    }
#pragma unroll 1
    for (; group < groups.stop; ++group) add_group(sums, group);
  }

  __device__ void add_group(Fragment<B> (&sums)[B::kParts], int group) {
    ring_.take();
    float2 scales;
#pragma unroll
    for (int part = 0; part < B::kParts; ++part) {
      start(products_[0], ring_, part);
      if (part == 0) scales = row_scales(ring_, group);
      const float2 factors = scaled_for(scales, ring_, part);
      finish_product<0>(products_[0]);
      if (part == B::kParts - 1) ring_.release();
      add_scaled(sums[part], products_[0], factors);
    }
    ring_.advance();
  }

  // The second product runs while the first is added. Only a tall tile of one part has the registers for that.
  __device__ void add_two_groups(Fragment<B>& sums, int group) {
    const Ring rings[] = {ring_, ring_.next()};
    float2 factors[2];
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      rings[turn].take();
      start(products_[turn], rings[turn], 0);
      factors[turn] = scaled_for(row_scales(rings[turn], group + turn), rings[turn], 0);
    }
    finish_product<1>(products_[0]);
    rings[0].release();
    add_scaled(sums, products_[0], factors[0]);
    finish_product<0>(products_[1]);
    rings[1].release();
    add_scaled(sums, products_[1], factors[1]);
    ring_.advance();
    ring_.advance();
  }

  // A flat tile may have fewer than 64 rows. The tensor cores then take the weight's first rows for the rest.
  __device__ void start(Fragment<B>& product, const Ring& ring, int part) const {
    start_product(product, ring.codes() + first_row_ * kGroup, ring.weight(part) + first_column_ * kGroup);
  }

  // Returns the scales of this thread's upper and lower row.
  __device__ float2 row_scales(const Ring& ring, int group) const {
    const int row = warp_row_ + lane() / 4;
    const float2 words{load_float(ring.row_scale(row)), load_float(ring.row_scale(row + 8))};
    return p_.scales.type == Type::kFloat ? words : float2{unpacked(words.x, group), unpacked(words.y, group)};
  }

  __device__ static float2 scaled_for(float2 scales, const Ring& ring, int part) {
    const float weight_scale = load_float(ring.weight_scale(part));
    return {scales.x * weight_scale, scales.y * weight_scale};
  }

  __device__ static void add_scaled(Fragment<B>& sums, const Fragment<B>& product, float2 factors) {
    const auto add = [](float2& sum, float2 term, float factor) {
      sum = {fmaf(term.x, factor, sum.x), fmaf(term.y, factor, sum.y)};
    };
#pragma unroll
    for (int run = 0; run < B::kWidth / kRunColumns; ++run) {
      add(sums[run].upper, product[run].upper, factors.x);
      add(sums[run].lower, product[run].lower, factors.y);
    }
    pin(sums);
  }

  const Product& p_;
  const Room& room_;
  Ring ring_;
  int warp_;
  int first_row_;  // This and the next two count from the tile's corner.
  int first_column_;
  int warp_row_;
  Fragment<B> products_[2];
};

}  // namespace fp8::hopper
