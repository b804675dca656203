// A row's mean and variance, from the pieces that its threads hold.
//
// Each group is added up, then the groups, in an order that depends on the width alone. So a row's result is the same
// under every plan, whatever else is in the batch.
#pragma once

#include "pieces.cuh"
#include "place.cuh"

namespace fp8 {

// Room for a float per group of the block's rows, each row rounded up to whole quads.
using GroupSums = float4[kMaxTeams];

constexpr int terms_of(Op op) { return is_layer_norm(op) ? 2 : 1; }

// A kernel holds its part of a row as it was stored, or as floats.
template <class Half, bool kKeepPacked>
__device__ __forceinline__ void read_values(const Piece& piece, Values& x) {
  kKeepPacked ? Half::unpack_apart(piece.pairs, x) : Half::unpack(piece.pairs, x);
}

template <class Half, bool kKeepPacked>
__device__ __forceinline__ void read_values(const Values& values, Values& x) {
  FP8_EACH(i, kPiece) x[i] = values[i];
}

// Sets `means[k]` to the row's mean of term k. `accumulate(sums, x)` adds one element's terms to `sums`.
template <class Half, bool kKeepPacked, class Held, int kSlots, int kTerms, class Accumulate>
__device__ __forceinline__ void row_means(const Problem& p, const Place& at, const Held (&pieces)[kSlots],
                                          GroupSums* shared, float (&means)[kTerms], Accumulate accumulate) {
  float sums[kSlots * kTerms] = {};
  FP8_EACH(slot, kSlots) {
    Values x;
    read_values<Half, kKeepPacked>(pieces[slot], x);
    FP8_EACH(i, kPiece) accumulate(sums + slot * kTerms, x[i]);
  }
  const float sum = team_sums(sums, at.lane);
  const uint32_t quads = ceil_div(at.end_group, 4), slot = at.lane / kTerms;
  float* mine = reinterpret_cast<float*>(shared[at.lane % kTerms] + at.row_in_block * quads);
  if (slot < kSlots && at.owns(slot)) mine[at.group(slot)] = sum;
  if (at.first_group == 0 && p.groups + slot < 4 * quads) mine[p.groups + slot] = 0.f;
  __syncthreads();

  FP8_EACH(k, kTerms) means[k] = 0.f;
#pragma unroll 1
  for (uint32_t quad = at.lane; quad < quads; quad += kTeam) {
    FP8_EACH(k, kTerms) {
      const float4 four = shared[k][at.row_in_block * quads + quad];
      means[k] += (four.x + four.y) + (four.z + four.w);
    }
  }
  const Divisor width(p.groups * kGroup);
  FP8_EACH(k, kTerms) {
    const float total = across_team(means[k], [](float a, float b) { return a + b; });
    means[k] = total < INFINITY ? width.into(total) : total;
  }
}

// Calls `finish(standardizer, centre)`, where `centre(x)` comes before the standardizer. `kKeepPacked` spends
// instructions on unpacking the row twice, to hold it in half the registers. `shared` has room for `terms_of(op)`.
template <Op op, class Half, bool kKeepPacked, class Held, int kSlots, class Finish>
__device__ __forceinline__ void with_statistics(const Problem& p, const Place& at, const Held (&pieces)[kSlots],
                                                GroupSums* shared, Finish finish) {
  const auto mean_square = [&](float centre) {
    float means[1];
    row_means<Half, kKeepPacked>(p, at, pieces, shared, means,
                                 [centre](float* sums, float x) { sums[0] = fmaf(x - centre, x - centre, sums[0]); });
    return means[0];
  };
  Standardizer standardizer{};
  if constexpr (is_layer_norm(op)) {
    float moments[2];
    row_means<Half, kKeepPacked>(p, at, pieces, shared, moments, [](float* sums, float x) {
      sums[0] += x;
      sums[1] = fmaf(x, x, sums[1]);
    });
    const float mean = moments[0], variance = fmaf(-mean, mean, moments[1]);
    standardizer.factor = inverse_deviation(variance, p.eps);
    standardizer.shift = -mean * standardizer.factor;
    // E[x^2] - mean^2 loses at most a bit while the mean is within one deviation of 0. A block with any other row takes
    // a second pass, and ends in a copy of the code, so that the usual one has no branch and no spills.
    const bool off_centre = !(mean * mean <= variance && variance < INFINITY);
    if (__builtin_expect(__syncthreads_or(off_centre), false)) {
      const float centre = off_centre ? mean : 0.f, centred = mean_square(centre);
      if (off_centre) standardizer = {inverse_deviation(centred, p.eps), 0.f};
      return finish(standardizer, [centre](float x) { return x - centre; });
    }
  } else if constexpr (is_norm(op)) {
    standardizer.factor = inverse_deviation(mean_square(0.f), p.eps);
  }
  finish(standardizer, [](float x) { return x; });
}

}  // namespace fp8
