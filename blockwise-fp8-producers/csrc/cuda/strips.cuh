// A kernel for large plain calls. A team takes the same groups of a strip of neighbouring rows, one row after another.
//
// It finds its place once for the whole strip. Lane r keeps the scales of row r, so that column-major scales are stored
// side by side too. The plain variant also holds its vectors as floats, and loads the next row while it computes. The
// streaming variant does neither, which leaves registers for more warps.
#pragma once

#include "statistics.cuh"
#include "steps.cuh"

namespace fp8 {

template <Op op, class Half, int kSlots, Variant kVariant>
__global__ __maxnreg__(registers(op, {Walk::kStrips, kVariant, kSlots})) void produce_strips(const Problem problem,
                                                                                             const Plan plan) {
  constexpr bool kAdaptive = op == Op::kAdaptiveLayerNorm, kHolds = kVariant == Variant::kPlain;
  Problem p = assuming_plain<op>(problem);
  // The rows of this place are strips. A norm's block has just one.
  const Place at = is_norm(op) ? Place(plan, p.groups) : Place(plan, plan.strips, plan.strips, p.groups);
  const uint32_t batch = kAdaptive ? plan.strips_per_batch.into(at.row_to_read) : 0;
  const uint32_t batch_rows = kAdaptive ? p.batch_rows.value : p.rows;
  const uint32_t top_in_batch = (at.row_to_read - batch * plan.strips_per_batch.value) * plan.design.depth;
  const uint32_t top = batch * batch_rows + top_in_batch, height = min(plan.design.depth, batch_rows - top_in_batch);
  if constexpr (kAdaptive) p.select_vectors(batch);
  const char* first = p.first.data + top * p.first.stride;
  const char* second = p.second.data + top * p.second.stride;
  char* codes = p.codes.data + top * p.codes.stride;
  wait_for_earlier_kernels();

  Piece pieces[kSlots], seconds[kSlots];
  const auto load_row = [&] {
    FP8_EACH(slot, kSlots) {
      pieces[slot] = load_piece(first, at.column(slot));
      if constexpr (has_second_input(op)) seconds[slot] = load_piece(second, at.column(slot));
    }
  };
  Values weights[kSlots], biases[kSlots] = {};
  if constexpr (kHolds) {
    load_row();
    FP8_EACH(slot, kSlots) {
      if (is_norm(op)) load_vector<Half>(p.weight, at.column(slot), weights[slot]);
      if (kAdaptive || (has_bias(op) && p.bias.data)) load_vector<Half>(p.bias, at.column(slot), biases[slot]);
    }
  }

  // Rows take turns with two sets of sums, since a thread may start a row while others still read the last one's.
  __shared__ GroupSums shared[2][terms_of(op)];
  float my_scales[kSlots] = {};
  // A short strip repeats its last row and drops the results, so that every thread reaches every shuffle and barrier.
#pragma unroll 1
  for (uint32_t turn = 0; turn < plan.design.depth; ++turn) {
    if constexpr (!kHolds) load_row();
    prefetch_ahead<op, kSlots>(p, plan, at, top + turn, first, second);
    Values values[kSlots], operands[kSlots];
    FP8_EACH(slot, kSlots) {
      Half::unpack(pieces[slot].pairs, values[slot]);
      if constexpr (has_second_input(op)) Half::unpack(seconds[slot].pairs, operands[slot]);
    }
    if (turn + 1 < height) {
      first += p.first.stride;
      second += p.second.stride;
      if constexpr (kHolds) load_row();
    }

    with_statistics<op, Half, false>(p, at, values, shared[turn % 2], [&](Standardizer standardizer, auto centre) {
      FP8_EACH(slot, kSlots) {
        const auto reader = [&](const Values& held, const Vector& vector) {
          return [&](Values& out) {
            kHolds ? read_values<Half, false>(held, out) : load_vector<Half>(vector, at.column(slot), out);
          };
        };
        const auto read_second = [&](Values& out) { read_values<Half, false>(operands[slot], out); };
        Values x;
        FP8_EACH(i, kPiece) x[i] = centre(values[slot][i]);
        transform<op, Half>(p, standardizer, x, read_second, reader(weights[slot], p.weight),
                            reader(biases[slot], p.bias));
        const float scale = divide_by_scale<op>(p, team_peak(x), x);
        if (at.owns(slot) && turn < height) store_codes(codes, at.column(slot), x);
        if (at.lane == turn) my_scales[slot] = scale;
      }
    });
    codes += p.codes.stride;
  }

  FP8_EACH(slot, kSlots) {
    if (at.owns(slot) && at.lane < height) store_scale(p, top + at.lane, at.group(slot), my_scales[slot]);
  }
  if (at.owns(0) && top + height == p.rows) {
#pragma unroll 1
    for (uint32_t row = p.rows; row < p.padded_rows; ++row)
      fill_padding(p, at, row, p.codes.data + row * p.codes.stride);
  }
}

}  // namespace fp8
